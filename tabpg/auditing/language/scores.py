"""Each token's weight on its score, from the loss's gradient at the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.language import tree
from tabpg.auditing.language.forward import Place
from tabpg.auditing.language.recording import Pass, Row, Transcript
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.formulas.rollout import Rollout

ENTROPY, EXACT_KL, FORWARD_KL = "entropy", "KL(π ‖ reference)", "KL(reference ‖ π)"
_TERMS = ((), (ENTROPY,), (EXACT_KL,), (FORWARD_KL,), (ENTROPY, EXACT_KL), (ENTROPY, FORWARD_KL))


@dataclass(frozen=True, eq=False)
class Sampled:
    """Every token of the answers that were rewarded, in the reward's order, with `rollout.batch`
    the call. `twins` is shared by tokens that no row of a batch could tell apart."""

    rollout: Rollout
    answer: Integers
    prompt: Integers
    era: Integers
    twins: Integers
    node: Integers
    action: Integers
    version: Integers


@dataclass(frozen=True, eq=False)
class Trained:
    """Every token that a loss was taken on. `index` is its place in `Sampled`. `rollout.batch` is
    its optimiser step, and `forward` its forward pass, whose `width` is the number of
    answer columns. `logits` and `gradient` are (tokens, actions)."""

    rollout: Rollout
    index: Integers
    forward: Integers
    backward: Integers
    version: Integers
    width: Integers
    is_certain: Flags
    logits: Floats
    gradient: Floats
    places: list[Place]


@dataclass(frozen=True, eq=False)
class GradientParts:
    """The loss's gradient is −(weights × score + Σ terms × their gradients), at `temperature`."""

    temperature: float
    weights: Floats
    terms: dict[str, Floats]
    misfit: float


def tabulate(
    seen: Transcript, rewards: dict[tuple[str, str], float], versions: dict[int, int]
) -> tuple[Sampled, Trained]:
    calls = np.bincount([answer.call for answer in seen.answers])
    used, limit = {seen.answers[row.answer].call for row in seen.rows}, seen.limit
    records, starts, twins = [], {}, {}  # type: ignore[var-annotated]
    for number, each in enumerate(seen.answers):
        if each.call in used or (calls[each.call] == 1 and each.version < len(seen.tables)):
            starts[number], version = len(records), versions.get(each.call, each.version)
            for node, action in tree.steps(each.prompt, each.words, limit):
                twin = twins.setdefault((each.era, each.words, node), len(twins))
                prompt = tree.PROMPTS.index(each.prompt)
                records.append((each.call, number, prompt, each.era, twin, node, action, version))
    call, answer, *others = np.array(records).T
    last, ends = answer != np.roll(answer, -1), others[4] == tree.ACTIONS.index(tree.END)
    paid = np.array([rewards[seen.answers[i].prompt, seen.answers[i].words] for i in answer])
    rollout = Rollout.of(paid * last, ends, truncated=last & ~ends, batch=call)
    sampled = Sampled(rollout, answer, *others)
    return sampled, _trained(seen, sampled, starts)


def _trained(seen: Transcript, sampled: Sampled, starts: dict[int, int]) -> Trained:
    lengths, passes = np.bincount(sampled.answer), {each: i for i, each in enumerate(seen.passes)}
    firsts: dict[tuple[int, int], tuple[Pass, int]] = {}
    records, places, gradients = [], [], []  # type: ignore[var-annotated]
    for row in seen.rows:
        source, length = row.source, lengths[row.answer]
        padded = np.vstack([row.gradient[row.columns, tree.LIVE], np.zeros(len(tree.ACTIONS))])
        gradient = padded[:length]
        first, at = firsts.setdefault((source.backward, row.answer), (source, len(records)))
        if first is not source and row.is_certain:  # One loss has two passes over this answer.
            gradients[at : at + length] = list(gradients[at : at + length] + gradient)
            continue
        gradients += list(gradient)
        width = source.ids.shape[1] - row.span.start
        for t in range(length):
            known = min(t, len(row.columns) - 1)
            places.append(Place(source, row.span, known, row.columns[known]))
            where = (row.update, passes[source], source.backward, source.version)
            records.append((starts[row.answer] + t, *where, width, row.is_certain))
    index, update, forward, backward, version, width, is_certain = np.array(records).T
    whole = sampled.rollout
    rollout = Rollout.of(
        whole.rewards[index],
        whole.terminated[index],
        truncated=whole.truncated[index],
        batch=update,
    )
    logits = np.array([place.logits[tree.LIVE] for place in places])
    gradient = seen.direction * np.array(gradients)
    forward, backward = (np.unique(ids, return_inverse=True)[1] for ids in (forward, backward))
    return Trained(
        rollout, index, forward, backward, version, width, is_certain > 0, logits, gradient, places
    )


def judge_positions(seen: Transcript) -> Iterator[Finding]:
    """Which positions have a gradient at all, and which token each of them scores."""
    rows: dict[tuple[Pass, int], list[Row]] = {}
    for row in seen.rows:
        rows.setdefault((row.source, row.span.row), []).append(row)
    shifts, before, after, limit = [], 0, 0, seen.limit
    for (source, index), own in rows.items():
        gradient, ids = abs(own[0].gradient), np.append(source.ids[index], [0, 0])
        is_live = gradient.max(axis=1) > 1e-6 * gradient.max()
        for column in np.flatnonzero(is_live & (gradient[:, 0] < gradient.max(axis=1) / 2)):
            shifts.append(ids[column : column + 3] == gradient[column].argmax())
        for row in own:
            is_live[row.columns[:limit]] = False
        before += is_live[: own[0].span.start - 1].sum()
        after += is_live[own[0].span.start - 1 :].sum()
    same, right, later = np.mean(shifts, axis=0) if shifts else (0, 1, 0)
    if max(same, later) > max(0.7, right):
        token = "that position's own token" if same > later else "the token two positions on"
        text = f"The logits at each position score {token}, and should score the next one."
        yield Finding("logits-off-by-one", f"{text} They are shifted by one.")
        return
    if before:
        text = (
            f"The loss has a gradient at {before} positions that predict the prompt or its padding."
        )
        yield Finding("prompt-in-loss", f"{text} Start the mask at the answer's first token.")
    if after:
        text = (
            f"The loss has a gradient at {after} positions of padding, after an answer's end token."
        )
        yield Finding("padding-in-loss", text)


def split_gradient(
    seen: Transcript, sampled: Sampled, trained: Trained, guess: float
) -> GradientParts | None:
    """The fewest terms that explain it, at the guessed temperature if that fits."""
    taken = np.eye(len(tree.ACTIONS))[sampled.action[trained.index]]
    reference = seen.tables[0][sampled.node[trained.index]]
    has_moved = np.array([stage > 0 for stage in seen.stages])[trained.version, None]
    gradient = trained.gradient * trained.is_certain[:, None]

    live = np.flatnonzero(gradient.any(axis=1))
    some = live[:: len(live) // 200 + 1]

    def fit(
        names: tuple[str, ...], temperature: float, at: Integers | slice = some
    ) -> GradientParts:
        logp, logq = log_softmax(
            np.array([trained.logits[at], reference[at]]) / temperature, axis=2
        )
        p, target = np.exp(logp), gradient[at]

        def through_mean(values: Floats) -> Floats:
            return p * (values - (p * values).sum(axis=1, keepdims=True))

        shapes = {
            ENTROPY: through_mean(-logp),
            EXACT_KL: through_mean(logp - logq) * has_moved[at],
            FORWARD_KL: (p - np.exp(logq)) * has_moved[at],
        }
        design = -np.stack([taken[at] - p, *(shapes[name] for name in names)], axis=1) / temperature
        found = np.linalg.pinv(design, rcond=1e-6).transpose(0, 2, 1) @ target[..., None]
        misfit = np.linalg.norm((found * design).sum(axis=1) - target) / np.linalg.norm(target)
        terms = dict(zip(names, found[:, 1:, 0].T, strict=True))
        return GradientParts(temperature, found[:, 0, 0], terms, float(misfit))

    def freely(names: tuple[str, ...]) -> GradientParts:
        grid = np.geomspace(0.1, 10, 13)
        best = min(grid, key=lambda temperature: fit(names, temperature).misfit)
        search = minimize_scalar(
            lambda temperature: fit(names, temperature).misfit ** 2,
            bounds=(best / 1.5, best * 1.5),
            options={"xatol": 1e-9},
        )
        return fit(names, float(search.x), slice(None))

    attempts = [((), False), ((), True), *((n, free) for free, n in product((0, 1), _TERMS[1:]))]
    splits = []
    for names, is_free in attempts:
        split = freely(names) if is_free else fit(names, guess, slice(None))
        if all(abs(each.sum()) > 0.7 * abs(each).sum() for each in split.terms.values()):
            splits.append(split)
            if split.misfit < seen.tolerance / 5:
                return split
    enough = min(1.5 * min(split.misfit for split in splits), seen.tolerance)
    return next((split for split in splits if split.misfit < enough), None)


def explain_score(sampled: Sampled, trained: Trained) -> Finding:
    """Why the gradient at the logits is no multiple of the score."""
    gradient = trained.gradient[trained.gradient.any(axis=1)]
    if np.mean(abs(gradient.sum(axis=1)) > 0.05 * abs(gradient).sum(axis=1)) > 0.5:
        text = (
            "The gradient at a token's logits does not sum to 0, so they are not normalised over "
            "the vocabulary: the log-softmax is missing, or runs along another axis."
        )
        return Finding("log-softmax-missing", text)
    at = abs(trained.gradient).sum(axis=1).argmax()
    score = np.eye(len(tree.ACTIONS))[sampled.action[trained.index[at]]]
    score -= np.exp(log_softmax(trained.logits[at]))
    measured = trained.gradient[at] * (score @ score) / (trained.gradient[at] @ score)
    text = (
        f"The gradient at one token's logits is a multiple of {measured.round(2).tolist()}, and "
        f"the score is {score.round(2).tolist()}. No temperature, entropy bonus or KL term makes "
        "up the difference. Check how the log-probabilities are taken from the logits."
    )
    return Finding("wrong-score", text)
