"""What `train` returns."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.display import Plottable, Printable, Summary, rounded
from tabpg.errors import TabpgError
from tabpg.files import atomic_write
from tabpg.lazy import cached_property

FORMAT = 1
SHOWN_RECORDS, SHOWN_DIVERGENCES = 6, 3


@dataclass(frozen=True, repr=False)
class Divergence(Printable):
    """The run of `seed` stopped after `update` updates, at the parameters that it had then."""

    seed: int
    update: int
    reason: str

    json_keys = ("seed", "update", "reason")

    def summary(self) -> Summary:
        return Summary(f"Seed {self.seed} at update {self.update:,}: {self.reason}")


@dataclass(frozen=True, eq=False, repr=False)
class Training(Plottable):
    """Row i of each array is the run of the integer seed `seed + i`.

    `J`, `gap`, `gradient_norm` and `steps` are (seeds, records), and record r was taken after
    `updates[r]` updates. They leave out any entropy bonus. Once a run has diverged its exact
    figures are nan, and its `steps` stand still. `optimum` is nan if it could not be found.

    `bias` (a norm) and `variance` (of one estimate, summed over the parameters) are
    (seeds, records), and `thetas` is (seeds, records, ...). Each is None unless it was asked for.
    `critic` is each run's last critic, if it learned one.
    """

    mdp: Any
    policy: Any
    name: str
    optimizer: str
    rate: float
    batch: int
    entropy: float
    seed: int
    updates: Integers
    theta: Floats
    J: Floats
    gradient_norm: Floats
    steps: Integers
    optimum: float
    divergences: tuple[Divergence, ...] = ()
    bias: Floats | None = None
    variance: Floats | None = None
    thetas: Floats | None = None
    critic: Floats | None = None
    notes: tuple[str, ...] = ()

    json_keys = (
        *("model", "objective", "name", "optimizer", "rate", "batch", "entropy", "seed", "seeds"),
        *("updates", "theta", "J", "optimum", "gap", "gradient_norm", "steps", "diverged"),
        *("divergences", "bias", "variance", "thetas", "critic", "notes"),
        *("observation_names", "action_names"),
    )

    @property
    def model(self) -> str:
        return self.mdp.name

    @property
    def objective(self) -> str:
        return self.mdp.objective

    @property
    def observation_names(self) -> tuple[str, ...] | None:
        """With `action_names`, what lets saved parameters be matched to a model by name."""
        return getattr(self.mdp, "table_names", {}).get("observation_names")

    @property
    def action_names(self) -> tuple[str, ...] | None:
        return getattr(self.mdp, "action_names", None)

    @property
    def seeds(self) -> int:
        return len(self.theta)

    @cached_property
    def gap(self) -> Floats:
        """`optimum` − J. The optimum sees the state and the step, which the policy may not."""
        return frozen(self.optimum - self.J)

    @cached_property
    def diverged(self) -> Flags:
        """(seeds,): whether each run stopped early. `divergences` says when and why."""
        flags = np.zeros(self.seeds, bool)
        flags[[divergence.seed - self.seed for divergence in self.divergences]] = True
        return frozen(flags, bool)

    def final_policy(self, run: int = 0) -> Any:
        """The policy with which one run ended, as `solve` and `compare` take it."""
        return self.policy.with_theta(self.theta[run])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file under the attributes' names, which `np.load` and `--theta` read."""
        require_npz(path)
        fields: dict[str, Any] = {key: getattr(self, key) for key in self.json_keys}
        del fields["divergences"]
        fields["diverged_at"] = np.array([each.update for each in self.divergences], np.int64)
        fields["reasons"] = np.array([each.reason for each in self.divergences], str)
        # A seed may exceed 64 bits, and NumPy would then pickle it.
        fields |= {"notes": np.array(self.notes, str), "seed": str(self.seed), "format": FORMAT}
        with atomic_write(path) as file:
            np.savez(file, **{key: value for key, value in fields.items() if value is not None})

    def summary(self) -> Summary:
        shown = np.unique(np.linspace(0, len(self.updates) - 1, SHOWN_RECORDS).round().astype(int))
        columns = ["update", "steps", "mean J", "10% J", "median J", "90% J", "gap", "|gradient|"]
        columns += ["bias", "variance"] * (self.bias is not None)
        columns += ["running"] * bool(self.divergences)
        title = (
            f"{self.name} on {self.mdp.title}: {self.optimizer}, rate {self.rate:g}, "
            f"batch {self.batch:,}, {self.seeds:,} seed{'s' * (self.seeds > 1)} from {self.seed}"
        )
        rows = [self._row(record) for record in shown]
        return Summary(title, columns, rows, [*self._remarks(), *self.notes])

    def _row(self, record: int) -> list[Any]:
        running = ~np.isnan(self.J[:, record])
        count = [int(running.sum())] * bool(self.divergences)
        figures = [self.gap, self.gradient_norm]
        figures += [table for table in (self.bias, self.variance) if table is not None]
        if not running.any():
            return [self.updates[record], *[None] * (5 + len(figures)), *count]
        J = self.J[running, record]
        with np.errstate(over="ignore", invalid="ignore"):
            medians = [np.median(table[running, record]) for table in figures]
            return [
                *(self.updates[record], int(np.median(self.steps[running, record])), J.mean()),
                *np.quantile(J, [0.1, 0.5, 0.9]),
                *(None if np.isnan(median) else rounded(median, 4) for median in medians),
                *count,
            ]

    def _remarks(self) -> Iterator[str]:
        yield "J is exact. Figures that name no statistic are medians over the seeds."
        if self.divergences:
            yield (
                f"{len(self.divergences):,} of {self.seeds:,} runs diverged, and each is left out "
                "from then on. A lower rate or a larger batch may help."
            )
            yield from (each.summary().title for each in self.divergences[:SHOWN_DIVERGENCES])


def require_npz(path: str | os.PathLike[str]) -> None:
    if not os.fspath(path).lower().endswith(".npz"):
        raise TabpgError(f"A training run is saved as .npz, not as {os.fspath(path)!r}. Rename it.")
