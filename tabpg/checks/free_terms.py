"""Faults that have no one formula: each adds some mixture of known terms to a correct output."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats, Integers
from tabpg.checks.formula import DEFAULT_CLIP
from tabpg.checks.levels import express
from tabpg.checks.matching import Columns
from tabpg.checks.reference import Reference

_MAX_ENTRIES = 2_000_000
_FACTORS = ("", "discounted", "call", "length")


class FreeFault(NamedTuple):
    """It can only arise in a check that has all of `needs`. `sign` is that of its first term."""

    name: str
    columns: Columns
    needs: frozenset[str]
    sign: int = 0


def _factor(reference: Reference, kind: str) -> Floats:
    if kind == "discounted":
        return reference.mask * reference.trial.discounts
    return reference.factor(kind)


def _indicators(reference: Reference, *keys: Integers) -> Floats | None:
    """A row for each combination of the keys that occurs, with a 1 in the cells that have it."""
    mask = reference.mask
    kinds, kind = np.unique(np.array(keys)[:, mask], axis=1, return_inverse=True)
    if kinds.shape[1] * reference.trial.probabilities.size > _MAX_ENTRIES:
        return None
    rows = np.zeros((kinds.shape[1], len(mask)))
    rows[kind.ravel(), np.flatnonzero(mask)] = 1
    return rows


def _table(reference: Reference, *keys: Integers, factor: str = "") -> Floats | None:
    """Any table over the keys, taken off the weights."""
    rows = _indicators(reference, *keys)
    if rows is None:
        return None
    return express(reference.options.level, reference.trial, rows * _factor(reference, factor))


def state_baseline(reference: Reference) -> Floats | None:
    """Any function of the state and the time, or of less on a large model. It is no fault."""
    states, t = reference.trial["states"], reference.trial["t"]
    tables = (_table(reference, *keys) for keys in ((states, t), (states,), (0 * t,)))
    return next((table for table in tables if table is not None), None)


def _action_baseline(reference: Reference, factor: str) -> Floats | None:
    return _table(reference, reference.trial["states"], reference.trial["actions"], factor=factor)


def _fitted_baseline(reference: Reference, by: str, factor: str) -> Floats | None:
    trial = reference.trial
    group = trial.episode_group[trial.episode]
    # In a small group or a summed gradient, a table would have room to fit anything.
    if by and (trial.steps.group or (reference.options.level == "gradient" and by != "t")):
        return _table(reference, group, factor=factor)
    return _table(reference, group, *(trial[key] for key in by.split()), factor=factor)


def _attached(reference: Reference, factor: str, by_ratio: bool) -> Floats | None:
    """The gradient through an advantage that depends on the logits, times what multiplies it."""
    trial = reference.trial
    states = _indicators(reference, trial["states"])
    if states is None:
        return None
    partner = trial.logp
    if by_ratio:
        low, high = reference.options.clip or DEFAULT_CLIP
        ratio = np.exp(trial.logp - trial["old_logp"])
        clipped = np.clip(ratio, 1 - low, 1 + high)
        partner = np.where(
            trial["advantages"] > 0, np.fmin(ratio, clipped), np.fmax(ratio, clipped)
        )
    partner = partner * _factor(reference, factor)
    directions = np.eye(trial.scores.shape[1])
    of_state = np.einsum("sc,ka->skca", states * partner, directions)
    # An advantage may hold the log-probability, be multiplied by a ratio, or hold a KL penalty.
    weights = [partner, reference.kl_weights("k1") * _factor(reference, factor)]
    weights += [] if by_ratio else [partner * trial["advantages"]]
    of_action = express("loss", trial, np.array(weights))
    return np.vstack([of_state.reshape(-1, of_action.shape[1]), of_action])


def _entropy(reference: Reference, factor: str) -> Floats:
    weights = _factor(reference, factor)[None]
    return express("loss", reference.trial, 0 * weights, weights)


def _kl(reference: Reference, form: str, factor: str) -> Floats:
    weights = -reference.kl_weights(form) * _factor(reference, factor)
    return express("loss", reference.trial, weights[None])


def _forms(name: str, needs: str, columns: list[Columns], sign: int = 0) -> list[FreeFault]:
    return [FreeFault(name, each, frozenset(needs.split()), sign) for each in columns]


_ENTROPIES: list[Columns] = [partial(_entropy, factor=factor) for factor in _FACTORS]

FREE_FAULTS = [
    *_forms(
        "action-dependent-baseline", "", [partial(_action_baseline, factor=f) for f in _FACTORS]
    ),
    *_forms(
        "same-batch-baseline",
        "coupled",
        [
            partial(_fitted_baseline, by=by, factor=factor)
            for by in ("", "t", "states", "states t")
            for factor in _FACTORS[:2]
        ],
    ),
    *_forms(
        "advantage-not-detached",
        "loss",
        [partial(_attached, factor=f, by_ratio=r) for r in (False, True) for f in _FACTORS],
    ),
    *_forms("flipped-entropy-sign", "loss no-entropy", _ENTROPIES, -1),
    *_forms("undeclared-term", "loss no-entropy", _ENTROPIES, 1),
    *_forms("undeclared-term", "entropy", _ENTROPIES),
    *_forms(
        "undeclared-term", "loss ref_logp", [partial(_kl, form="k1", factor=f) for f in _FACTORS]
    ),
    *_forms(
        "kl-estimate-as-loss",
        "loss ref_logp",
        [partial(_kl, form=f"{k} as loss", factor=f) for k in ("k1", "k3") for f in _FACTORS],
        1,
    ),
]
