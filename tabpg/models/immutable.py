"""What both kinds of model share: they never change, and are equal if their contents are."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import NoReturn, TypeVar

from tabpg.display import Printable


class ImmutableModel(Printable):
    """A subclass stores its attributes through `vars(self)`."""

    name: str
    notes: tuple[str, ...]
    """What was assumed or renormalised in reading the model. A note that begins with the name of
    a setting is dropped when that setting is replaced."""

    @property
    def objective(self) -> str:
        """The objective in words, such as "discounted, gamma = 0.9"."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A hash of all that can affect a result, and so not of `name` or `notes`."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        """The name and the objective, with which every result begins."""
        return f"{self.name or type(self).__name__} ({self.objective})"

    def _notes_without(self, settings: Collection[str]) -> list[str]:
        return [note for note in self.notes if note.partition(" ")[0] not in settings]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImmutableModel) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __setattr__(self, key: str, value: object) -> NoReturn:
        raise AttributeError(f"A model is immutable. Use model.replace({key}=...).")

    def __delattr__(self, key: str) -> NoReturn:
        self.__setattr__(key, None)


Model = TypeVar("Model", bound=ImmutableModel)
Derived = TypeVar("Derived")


def once_per_model(derive: Callable[[Model], Derived]) -> Callable[[Model], Derived]:
    """Keep the result with the model, as `train` may ask again for every run at every update."""
    key = f"{derive.__module__}.{derive.__name__}"

    @wraps(derive)
    def kept(model: Model) -> Derived:
        if key not in vars(model):
            vars(model)[key] = derive(model)
        derived: Derived = vars(model)[key]
        return derived

    return kept
