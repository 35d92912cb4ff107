"""The table of what the loss scored, and with what weight."""

from collections import Counter, defaultdict
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.judging.matching import UNKNOWN
from tabpg.auditing.recording import IMPOSSIBLE, Family, Moment, Ratios, SeenHead
from tabpg.auditing.report import Unseen
from tabpg.checks.diagnosis.numbers import Blocks
from tabpg.checks.formulas import heads as formulas
from tabpg.checks.formulas.rollout import ratio_or_zero

_BY_DIMENSION = ("parameters", "actions", "weights", "bonus", "slopes", "whole")


@dataclass
class ScoredRows:
    """A row for each time that the policy at an observation got a gradient.

    `parameters`, `slopes` and `whole` are (rows, dimensions, parameters), and `actions`, `weights`
    and `bonus` are (rows, dimensions). Gradients point uphill: `weights` multiply log π and `bonus`
    the entropy, and `slopes` and `whole` are a head's. `own_ratio`, `low` and `high` are the
    program's ratio and clip. These three and `whole` are nan where they were not seen.
    """

    input: Integers
    observation: Integers
    time: Integers
    backward: Integers
    update: Integers
    rollout: Integers
    version: Integers
    parameters: Floats
    actions: Floats
    weights: Floats
    bonus: Floats
    slopes: Floats
    whole: Floats
    attached: Flags
    own_ratio: Floats
    low: Floats
    high: Floats

    def __getitem__(self, rows: Any) -> "ScoredRows":
        return ScoredRows(*(getattr(self, each.name)[rows] for each in fields(self)))

    @property
    def weight(self) -> Floats:
        return self.weights.mean(axis=1)

    @property
    def live(self) -> Flags:
        return np.asarray(self.weights.any(axis=1))

    @property
    def has_gradient(self) -> Flags:
        """From any term of the loss."""
        gradients = np.abs(self.slopes) + np.abs(np.nan_to_num(self.whole))
        return np.asarray(self.live | self.bonus.any(axis=1) | gradients.any(axis=(1, 2)))

    @property
    def is_unscored(self) -> Flags:
        """The rows that got their gradient by no call of `log_prob`."""
        return np.asarray(np.isnan(self.actions[:, 0]) & np.isnan(self.weights[:, 0]))

    @property
    def passes(self) -> Integers:
        """The backward passes, numbered from 0."""
        return np.unique(self.backward, return_inverse=True)[1]


def scoring_moment(head: SeenHead) -> Moment | None:
    """When a gradient first came for the head's log-probabilities, if one did."""
    gradients = [score.gradient for score in head.scores]
    if head.family == Family.CATEGORICAL:
        gradients.append(head.slopes)
    return next((gradient.moment for gradient in gradients if gradient.moment), None)


def gradient_moment(head: SeenHead) -> Moment | None:
    """The same for any gradient. A continuous head may get one without being scored."""
    is_continuous = head.family != Family.CATEGORICAL
    other = head.bonus.moment or head.whole.moment or head.slopes.moment
    return scoring_moment(head) or (other if is_continuous else None)


def by_call(heads: list[SeenHead]) -> list[list[SeenHead]]:
    calls = defaultdict(list)
    for head in heads:
        calls[head.call, head.version, head.rows.tobytes()].append(head)
    return list(calls.values())


def padded(array: Floats, width: int, filler: float = IMPOSSIBLE) -> Floats:
    if array.shape[2] >= width:
        return array
    return np.pad(array, [(0, 0), (0, 0), (0, width - array.shape[2])], constant_values=filler)


def tabulate(heads: list[SeenHead], dimensions: int, width: int) -> ScoredRows:
    """In the order of the backward passes. Without `log_prob`, actions and weights are nan."""
    tables = [_call(call, dimensions, width) for call in by_call(heads)]
    tables = [table for table in tables if table.actions.shape[1] == dimensions]
    if not tables:
        raise Unseen(
            f"The loss does not score all {dimensions} dimensions of the action with one kind of "
            "distribution. Sum the log-probabilities of them all, or audit it on a simpler space."
        )
    columns = ([getattr(table, each.name) for table in tables] for each in fields(ScoredRows))
    rows = ScoredRows(*map(np.concatenate, columns))
    return rows[np.argsort(rows.backward, kind="stable")]


def _call(call: list[SeenHead], dimensions: int, width: int) -> ScoredRows:
    scored = [head for head in call if any(score.gradient.moment for score in head.scores)]
    parts = [_head(head, width) for head in scored or [h for h in call if h.by_hand] or call]
    if parts[-1].actions.shape[1] == dimensions:  # A policy may be masked or built a second time.
        return replace(parts[-1], weights=np.sum([part.weights for part in parts], axis=0))
    joined = {key: np.hstack([getattr(part, key) for part in parts]) for key in _BY_DIMENSION}
    return replace(parts[0], **joined)


def _head(head: SeenHead, width: int) -> ScoredRows:
    n, dimensions = shape = head.parameters.shape[:2]
    scores = [score for score in head.scores if score.gradient.moment]
    main = next((score for score in scores if not score.attached), scores[0] if scores else None)
    weights = np.zeros(shape) if main else np.full(shape, np.nan)
    bonus = np.zeros(shape) - head.bonus.array
    for score in scores:
        if score is main or not score.attached:
            weights -= score.gradient.array
        else:  # A second, reparameterised draw is there to estimate the entropy.
            bonus += score.gradient.array
    slopes = -head.slopes.array if head.slopes.moment else np.zeros(shape)
    whole = -head.whole.array if head.whole.moment else np.full(head.parameters.shape, np.nan)
    ratios = head.ratios if head.ratios and np.size(head.ratios.values) == n else Ratios(np.nan)
    moment = gradient_moment(head)
    assert moment is not None
    return ScoredRows(
        input=head.rows,
        observation=head.rows,
        time=np.full(n, head.time),
        backward=np.full(n, moment.backward),
        update=np.full(n, moment.update),
        rollout=np.full(n, moment.rollout),
        version=np.full(n, head.version),
        parameters=padded(head.parameters, width),
        actions=main.actions if main else np.full(shape, np.nan),
        weights=weights,
        bonus=bonus,
        slopes=padded(slopes.reshape(n, dimensions, -1), width, 0),
        whole=padded(whole, width, 0),
        attached=np.full(n, bool(main and main.attached)),
        own_ratio=np.full(n, ratios.values),
        low=np.full(n, ratios.low),
        high=np.full(n, ratios.high),
    )


def merge_passes(rows: ScoredRows) -> ScoredRows:
    """A second forward pass over the same steps, as for the entropy, joins the one that scores."""
    unscored, repeats = rows.is_unscored, Counter[tuple[int, ...]]()
    if not unscored.any():
        return rows
    keys = np.column_stack([rows.time, rows.backward, rows.version, rows.observation]).tolist()
    firsts: dict[tuple[int, ...], int] = {}
    kept = np.ones(len(keys), bool)
    for row in np.argsort(unscored, kind="stable").tolist():
        key = tuple(keys[row])
        repeats[key] += 1  # A minibatch may have drawn a step twice.
        first = firsts.setdefault((*key[1:], repeats[key]), row)
        if first != row and unscored[row] and rows.observation[row] != UNKNOWN:
            kept[row] = False
            for gradients in (rows.bonus, rows.slopes, rows.whole):
                gradients[first] += gradients[row]
    return rows[kept]


def weigh_softmaxes(rows: ScoredRows, taken: Floats) -> None:
    """Fill in the actions and weights of the rows that were scored without `log_prob`.

    The weight is the gradient at the action's log-probability, less the entropy's part. The
    gradients at the other actions measure that part.
    """
    where = np.flatnonzero(rows.is_unscored)
    if not len(where):
        return
    largest = abs(rows.slopes[where]).argmax(axis=2)
    taken = np.where(np.isnan(taken[where]), largest, taken[where] - np.nanmin(taken, axis=0))
    actions = taken.astype(int).clip(0, rows.slopes.shape[2] - 1)
    weights, misfit = _split(rows[where], actions)
    if misfit > 1e-3 and (other := _split(rows[where], largest))[1] < 0.3 * misfit:
        actions, (weights, misfit) = largest, other
    if misfit > 0.1:
        raise Unseen(
            "Its loss weighs every action at each step, as discrete SAC and expected policy "
            "gradients do. The audit knows losses that score the action that was taken."
        )
    rows.actions[where], rows.weights[where] = actions, weights


def _split(rows: ScoredRows, actions: Integers) -> tuple[Floats, float]:
    """The weights if these actions were scored, and the share of the gradient that is left over."""
    logs, slopes = rows.parameters, rows.slopes
    size, width = np.linalg.norm(slopes), logs.shape[2]
    if abs(slopes.sum(axis=2)).max() < 1e-5 * abs(slopes).max():  # It was read at the logits.
        head = formulas.categorical(logs.reshape(-1, width), actions.ravel())
        weights, left = head.split(slopes.reshape(-1, width))
        return weights.reshape(actions.shape), float(np.linalg.norm(left) / size)
    chances, is_taken = np.exp(logs), np.arange(width) == actions[..., None]
    entropy = -(chances * logs).sum(axis=2, keepdims=True)
    live = slopes.any(axis=2, keepdims=True)
    blocks, fits = Blocks(np.repeat(rows.passes, logs[0].size)), []
    for offset in (1, 0, entropy, 1 + entropy):  # These are the ways to write an entropy.
        term = chances * (logs + offset) * live
        factors = blocks.slopes(slopes.ravel(), (term * ~is_taken).ravel())
        left = slopes - factors.reshape(logs.shape) * term
        misfit = float(ratio_or_zero(np.linalg.norm(left * ~is_taken), size))
        fits.append(((left * is_taken).sum(axis=2), max(misfit, 1e-6)))
    return min(fits, key=lambda fit: fit[1])
