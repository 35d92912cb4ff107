"""Whether the sampler and the scorer run the same policy, and whether that is the model itself.

Every forward pass is compared with a clean one. A difference is explained from its inputs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.language import tree
from tabpg.auditing.language.recording import Draw, Pass, Stage, Transcript
from tabpg.auditing.language.tree import Span
from tabpg.auditing.report import Unseen
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.formulas.heads import excess_likelihood

_SIGMAS = 5
FAULTS = {
    "dropout": "The pass draws random numbers, so dropout is on, and the sampled and the scored "
    "policy differ. Call model.eval(), or set the dropout to 0.",
    "padding-after-prompt": "Prompts are padded on the right, so the first token follows padding. "
    "Pad them on the left.",
    "attention-mask-missing": "The answer attends to padding, or to another sequence in its row. "
    "Pass an attention mask that is 0 there.",
    "attention-mask-hides-tokens": "The attention mask hides tokens of the prompt or the answer. "
    "It should hide padding alone.",
    "wrong-positions": "Its positions don't count from the prompt's first token, as when left "
    "padding shifts them. Pass position_ids = attention_mask.cumsum(-1) - 1, clamped at 0.",
    "forward-pass-differs": "Its tokens, mask and positions are right, so look at its cache, its "
    "weights and whatever is done to the hidden states.",
}


@dataclass(frozen=True)
class Place:
    """Where a pass gives the logits after `t` words of a sequence."""

    source: Pass
    span: Span
    t: int
    column: int

    @property
    def logits(self) -> Floats:
        return self.source.logits[self.span.row, self.column]


@dataclass(frozen=True)
class SamplerReading:
    """`versions` has the policy that drew the answers of each call. It is empty if no draw was
    seen. `kept` is the most tokens that a draw chose among, if it cut any off."""

    temperature: float | None
    versions: dict[int, int]
    findings: list[Finding]
    kept: int | None = None


def judge_passes(seen: Transcript, places: Iterable[tuple[Place, int]], role: str) -> list[Finding]:
    """Compare each place's logits with those of a version of the policy."""
    worst: dict[str, float] = {}
    for place, version in places:
        gap = _gap(place, seen.tables[version])
        if gap > (0.3 if seen.is_half else 2e-3):
            name = _cause(place)
            worst[name] = max(worst.get(name, 0), gap)
    if worst.keys() & {"forward-pass-differs", "padding-after-prompt"}:
        worst.pop("wrong-positions", None)  # Rotary models don't mind a shift.
    return [
        Finding(
            name,
            f"In the {role} pass, log-probabilities are up to {gap:.2g} from those of the same "
            f"tokens without padding. {FAULTS[name]}",
        )
        for name, gap in worst.items()
    ]


def judge_unscored_passes(seen: Transcript) -> list[Finding]:
    """The passes that give old or reference log-probabilities. They may only serve a log."""
    places = [(place, version) for own, version in _unscored(seen) for place in own]
    return judge_passes(seen, places, "reference's or the old policy's")


def reference_eras(seen: Transcript) -> list[int]:
    """Those in which some pass had the first weights, while the policy had others."""
    return [
        own[0].source.era
        for own, version in _unscored(seen)
        if seen.stages[own[0].source.version] > Stage.STILL == seen.stages[version]
    ]


def _unscored(seen: Transcript) -> Iterator[tuple[list[Place], int]]:
    for source in seen.passes:
        if not (source.gradients or source.began_bare) and source.version < len(seen.tables):
            own = [
                Place(source, span, t, span.start + t - 1)
                for span in source.spans
                for t in range(len(span.words))
                if span.node(t) >= 0 and (source.mask is None or source.mask[span.row, span.start])
            ]
            if own:
                yield own, _nearest_version(seen, own, source.version)


def judge_sampler(seen: Transcript) -> SamplerReading:
    calls = {seen.answers[row.answer].call for row in seen.rows}
    draws = [draw for draw in seen.draws if draw.call in calls]
    limit = seen.limit
    drawn = [(draw, *pair) for draw in draws for pair in _drawn_at(draw, limit)]
    if not drawn:
        return SamplerReading(None, {}, [])
    versions = {}
    for call in {draw.call for draw, *_ in drawn}:
        own = [place for draw, place, _ in drawn if draw.call == call]
        versions[call] = _nearest_version(seen, own, own[0].source.version)
    findings = judge_passes(seen, [(p, versions[draw.call]) for draw, p, _ in drawn], "sampling")
    logits, chances = np.array([p.logits for _, p, _ in drawn]), np.array([q for *_, q in drawn])
    slope, misfit = _slope(logits, chances)
    if misfit > 3 * seen.tolerance:
        each = ([draw.call == call for draw, *_ in drawn] for call in versions)
        if max(_slope(logits[rows], chances[rows])[1] for rows in each) < 3 * seen.tolerance:
            raise Unseen("The sampler's temperature changes. Hold it constant for the audit.")
        for column, name in ((0, "first"), (-2, "last but one")):
            others = [p.source.logits[p.span.row].take(column, 0, mode="wrap") for _, p, _ in drawn]
            if _slope(np.array(others), chances)[1] < 3 * seen.tolerance:
                text = f"The sampler reads the logits at the {name} position, and not at the last."
                return SamplerReading(
                    None, versions, [Finding("sampler-reads-other-position", text)]
                )
        text = (
            "The sampler's probabilities are no softmax of the logits at any temperature, as under "
            "a repetition penalty, so it is another policy that is scored. Sample from the softmax."
        )
        return SamplerReading(None, versions, [*findings, Finding("sampler-reshaped", text)])
    is_cut = (chances == 0) & (softmax(slope * logits, axis=1) > 1e3 * draws[0].smallest)
    kept = int((chances > 0).sum(axis=1).max())
    truncation = _truncation(logits, is_cut, draws[0].top_k)
    if truncation:
        findings.append(Finding("sampler-truncated", truncation))
    return SamplerReading(
        1 / slope if slope else None, versions, findings, kept if truncation else None
    )


def judge_frequencies(logp: Floats, actions: Integers) -> list[Finding]:
    """A test of the sampled tokens against the scored policy, for when the draws are not seen."""
    sigmas = excess_likelihood(logp, actions)
    if np.mean(logp.argmax(axis=1) == actions) > 0.97 and sigmas > _SIGMAS:
        text = "Decoding is greedy, so no answer is sampled from the policy. Pass do_sample=True."
        return [Finding("greedy-sampling", text)]
    if abs(sigmas) < _SIGMAS:
        return []
    text = (
        f"Likely tokens are sampled {'more' if sigmas > 0 else 'less'} often than the scored "
        f"policy has them, by {abs(sigmas):.0f} standard errors. Look for a temperature, a top-k "
        "or a top-p that only one side uses."
    )
    return [Finding("sampler-differs", text)]


def _gap(place: Place, table: Floats) -> float:
    return float(np.ptp(place.logits[tree.LIVE] - table[place.span.node(place.t)]))


def _nearest_version(seen: Transcript, places: list[Place], latest: int) -> int:
    """A separate copy may hold earlier weights than the policy does."""
    some = places[:: len(places) // 12 + 1]
    nodes, logits = [p.span.node(p.t) for p in some], [p.logits[tree.LIVE] for p in some]
    tables = np.array([table[nodes] for table in seen.tables[: latest + 1]])
    errors = np.ptp(tables - logits, axis=2).sum(axis=1)
    return int(np.flatnonzero(~(errors > 1.5 * errors.min() + 1e-3))[-1])


def _cause(place: Place) -> str:
    source, span = place.source, place.span
    own = np.zeros(place.column + 1, bool)
    own[span.first : span.prompt_end + 1] = own[span.start :] = True
    visible = own if source.mask is None else source.mask[span.row, : place.column + 1]
    positions = source.positions[span.row, : place.column + 1][own]
    if source.is_random:
        return "dropout"
    if place.t == 0 and place.column > span.prompt_end:
        return "padding-after-prompt"
    if (visible & ~own).any() or (source.mask is None and not own.all()):
        return "attention-mask-missing"
    if (own & ~visible).any():
        return "attention-mask-hides-tokens"
    is_shifted = (positions != np.arange(len(positions))).any()
    return "wrong-positions" if is_shifted else "forward-pass-differs"


def _drawn_at(draw: Draw, limit: int) -> Iterator[tuple[Place, Floats]]:
    """Each unfinished row of the pass before a draw, with the probabilities it was drawn from."""
    source, rows = draw.source, draw.probabilities
    spans = source.spans
    unfinished = [span for span in spans if not span.has_end]
    if len(rows) == len(unfinished):
        spans = unfinished
    if not spans or len(rows) % len(spans):
        return
    is_sorted = (np.diff(rows, axis=1) <= 0).all()  # as top-p and top-k code often leaves them
    is_first = not any(span.words for span in spans)
    for span, chances in zip(spans, rows[:: len(rows) // len(spans)], strict=True):
        t = len(span.words)
        if span.has_end or t >= limit or span.node(t) < 0:
            continue
        last = span.start + t - 1 if t else span.prompt_end
        options = []
        for column in dict.fromkeys([last, source.ids.shape[1] - 1]):
            place, full = Place(source, span, t, column), np.zeros(tree.VOCABULARY)
            order = np.argsort(-place.logits) if is_sorted else np.arange(tree.VOCABULARY)
            full[order[: len(chances)]] = chances
            options.append((place, full))
        if len(options) > 1:
            options.sort(key=lambda pair: _slope(pair[0].logits[None], pair[1][None])[1])
        if options[0][0].column == last or is_first:
            yield options[0]


def _slope(logits: Floats, chances: Floats) -> tuple[float, float]:
    """1 / temperature, and the root-mean-square error of log-probabilities under it."""
    used = chances[:, tree.LIVE] > 0
    both = np.array([logits[:, tree.LIVE], np.log(np.where(used, chances[:, tree.LIVE], 1))]) * used
    x, y = (both - both.sum(2, keepdims=True) / np.maximum(used.sum(1, keepdims=True), 1)) * used
    slope = float((x * y).sum() / max((x * x).sum(), 1e-300))
    elsewhere = 1 - (chances[:, tree.LIVE].sum(axis=1) / chances.sum(axis=1)).mean()
    return slope, float(np.sqrt(np.mean((y - slope * x) ** 2)) + elsewhere)


def _truncation(logits: Floats, is_cut: Flags, top_k: int | None) -> str | None:
    """Tokens that are never drawn anyway may be banned by name, but not by rank."""
    rest = "The scorer normalises over every token, so it scores another policy than was sampled."
    counts = (~is_cut).sum(axis=1)
    highest_cut = np.where(is_cut, logits, -np.inf).max(axis=1)
    by_rank = is_cut.any() and (highest_cut <= np.where(is_cut, np.inf, logits).min(axis=1)).all()
    if (
        by_rank
        and (np.ptp(counts) > 0 or counts[0] == len(tree.ACTIONS))
        and counts.max() <= len(tree.ACTIONS)
    ):
        return f"The sampler cuts off unlikely tokens, by top-p or min-p. {rest} Pass top_p=1."
    if by_rank or top_k:
        k = top_k or counts.min()
        default = ", which is the default of generate()" if top_k == 50 else ""
        kept = f"The sampler keeps only the top-k tokens, with top_k={k}{default}."
        return f"{kept} {rest} Pass top_k=0."
    if is_cut[:, tree.LIVE].any():
        return f"The sampler bans some tokens, as min_new_tokens bans the end token. {rest}"
    return None
