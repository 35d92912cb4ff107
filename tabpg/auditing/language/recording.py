"""What was seen of a trainer, as NumPy arrays, and which answer each row that it trained on is."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import Any

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.language import tree
from tabpg.auditing.language.tree import Span
from tabpg.checks.diagnosis.findings import Finding

HALF_TOLERANCE = 0.03
FULL_TOLERANCE = 1e-4


class Stage(IntEnum):
    """Each stage brings in one more unknown."""

    STILL = 0  # The policy is the reference, so the advantages and the divisor show alone.
    APART = 1  # It is held at another point, where the KL term shows.
    MOVING = 2  # It moves after every step, so answers that are used again have ratios.
    DONE = 3


@dataclass(eq=False)
class Pass:
    """A forward pass, with those that continue it. Arrays start with (rows, columns).

    `gradients` has the loss's gradient at the logits, in parts that start at a column. It
    `is_random` if it drew random numbers, and `began_bare` if its first part had prompts alone.
    """

    backbone: Any
    version: int
    era: int
    is_graded: bool
    ids: Integers
    mask: Flags | None
    positions: Integers
    logits: Floats
    is_random: bool
    began_bare: bool
    backward: int = -1
    gradients: list[tuple[int, bool, Floats]] = field(default_factory=list)

    @property
    def spans(self) -> list[Span]:
        return list(tree.spans(self.ids, self.mask))

    @property
    def is_direct(self) -> bool:
        return any(is_direct for _, is_direct, _ in self.gradients)

    def gradient(self) -> Floats:
        """A reading at the logits is preferred to one that was solved for from hidden states."""
        total = np.zeros(self.logits.shape)
        for start, is_direct, part in self.gradients:
            if is_direct == self.is_direct:
                total[:, start : start + part.shape[1]] += part
        return total


@dataclass(frozen=True, eq=False)
class Draw:
    """A call of `multinomial` after a pass, as that was then. `call` will reward it."""

    source: Pass
    probabilities: Floats
    smallest: float
    call: int
    top_k: int | None


@dataclass(frozen=True, eq=False)
class Answer:
    """One that was rewarded. An `era` is the calls of the reward between two optimiser steps."""

    prompt: str
    words: str
    call: int
    era: int
    version: int


@dataclass(frozen=True, eq=False)
class Row:
    """One use of an answer in a loss. `columns` are where its tokens are scored."""

    source: Pass
    span: Span
    answer: int
    columns: list[int]
    gradient: Floats
    update: int
    is_certain: bool


@dataclass(eq=False)
class Transcript:
    """`tables` has the (nodes, actions) logits of each version of the policy. The first is the
    reference. `stray` has the rows that were trained on and never rewarded."""

    tables: list[Floats] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    stray: list[Span] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    updates: int = 0
    scattered: int = 0  # rows of another era than most of their update's
    direction: int = 1  # −1 if the optimiser maximises
    is_half: bool = False
    has_autocast: bool = False
    has_critic: bool = False

    @property
    def tolerance(self) -> float:
        return HALF_TOLERANCE if self.is_half else FULL_TOLERANCE

    @property
    def limit(self) -> int:
        """The trainer's own limit on an answer's length."""
        return max(1, *(len(answer.words) for answer in self.answers))

    def finished_eras(self) -> list[int]:
        """Those whose answers had every chance to be trained on."""
        return sorted({answer.era for answer in self.answers})[:-3]

    def forget_untrained(self) -> None:
        """Drop what was sampled after the last step of a run."""
        self.answers = [answer for answer in self.answers if answer.era < self.updates]
        last = self.answers[-1].call if self.answers else -1
        self.draws = [draw for draw in self.draws if draw.call <= last]
        self.passes = [each for each in self.passes if each.version < len(self.tables)]

    def add_update(self, passes: list[Pass]) -> None:
        """Match the rows of one optimiser step to answers, through any shuffle."""
        rewarded = defaultdict(list)
        for index, each in enumerate(self.answers):
            rewarded[each.prompt, each.words].append(index)
        found, limit = [], self.limit
        for source in passes:
            gradient = source.gradient()
            for span in source.spans:
                options = _options(source, span, gradient[span.row], rewarded, limit)
                if any(options):
                    found.append((source, span, gradient[span.row], options))
                elif gradient[span.row].any():
                    self.stray.append(span)
        eras = Counter(
            era for *_, options in found for era in {self.answers[i].era for i in chain(*options)}
        )
        uses = Counter(row.answer for row in self.rows)
        # Rows that could be several answers take those that are left over.
        for source, span, gradient, options in sorted(found, key=lambda each: len(each[3])):
            era = max((self.answers[i].era for i in chain(*options)), key=lambda e: (eras[e], e))
            self.scattered += eras[era] < max(eras.values())
            here = ([i for i in option if self.answers[i].era == era] for option in options)
            choices = next(filter(None, here))
            answer = min(choices, key=lambda i: (uses[i], -self.answers[i].call))
            uses[answer] += 1
            columns = list(range(span.start - 1, span.start + len(span.words)))
            if gradient[span.prompt_end].any():  # It stepped over padding after the prompt.
                columns[0] = span.prompt_end
            is_certain = len({self.answers[i].words for i in choices}) == 1
            self.rows.append(Row(source, span, answer, columns, gradient, self.updates, is_certain))
        self.updates += 1


def _options(
    source: Pass,
    span: Span,
    gradient: Floats,
    rewarded: dict[tuple[str, str], list[int]],
    limit: int,
) -> list[list[int]]:
    """The answers that a row may be, likeliest first.

    A last token need not be an input. It is then where the score has its largest entry.
    """
    if not span.is_open or len(span.words) >= limit:
        return [rewarded[span.prompt, span.words]]
    if source.mask is not None and span.words and not source.mask[span.row, span.start]:
        # A cut answer that is masked out may also be trimmed.
        cut = [words for words in tree.ANSWERS if len(words) == limit]
        trimmed = [i for w in cut if w.startswith(span.words) for i in rewarded[span.prompt, w]]
        return [[], [], trimmed]
    endings = [rewarded[span.prompt, span.words + word] for word in [*tree.WORDS, ""]]
    last = gradient[-1, tree.LIVE]
    complete = [*chain(*endings)] if len(span.words) == limit - 1 else endings[-1]
    taken = abs(last).argmax()
    if last.any() and abs(last[taken]) > 0.49 * abs(last).sum():  # Other terms may outweigh it.
        return [endings[taken], complete]
    return [[], complete, [*chain(*endings)]]
