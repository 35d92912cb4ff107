"""A change to one of the scripts in a `blind` folder."""

from typing import NamedTuple


class Edit(NamedTuple):
    """An explanation of it must have one of `words`. The last two are for language models."""

    name: str
    script: str
    old: str
    new: str
    difference: str
    words: tuple[str, ...] = ()
    architecture: str = "llama"
    config: dict[str, float] | None = None

    def source(self, folder):
        """The text of the script with this edit made."""
        text = (folder / self.script).read_text(encoding="utf-8")
        if text.count(self.old) != 1:
            raise ValueError(f"{self.name}: the old text must occur once in {self.script}")
        return text.replace(self.old, self.new)
