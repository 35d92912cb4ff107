"""A sample of the mutants. `python -m tests.checks.mutants` judges them all."""

from functools import cache

import numpy as np
import pytest

from tests.checks import mutants
from tests.checks.judge import Judge
from tests.checks.mutator import STYLES, check, edits

PER_STYLE = 6


@cache
def judge_of(name):
    return Judge(STYLES[name])


@cache
def sample(name, count):
    sources = edits(STYLES[name])
    return [sources[i] for i in np.random.default_rng(0).choice(len(sources), count, replace=False)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.peers] * style.is_loss)
        for name, style in STYLES.items()
    ],
)
def test_a_mutant_is_wrong_if_its_numbers_are_and_is_explained_truly(name):
    judge, truths = judge_of(name), []
    for source in sample(name, PER_STYLE):
        kind, verdict, true = mutants.outcome(judge, source)
        assert mutants.is_right(kind, verdict), f"{source}\n{verdict}"
        truths += [true] * (kind == "faulty")
    assert truths and sum(map(bool, truths)) >= len(truths) - 1


def test_the_judge_rejects_the_explanation_of_another_fault():
    style = STYLES["gae loop"]
    judge, first = judge_of("gae loop"), style.source.replace("~b.terminated", "~b.done")
    verdict = check(style, first)
    assert all(judge.claims(first, verdict))
    assert not all(judge.claims(style.source.replace("- b.values", "+ b.values"), verdict))


@pytest.mark.peers
@pytest.mark.parametrize("name", ["rollout buffer", "grpo", "ppo"])
def test_a_verdict_is_the_same_on_each_backend_and_batch_size(name):
    style = STYLES[name]
    judge = judge_of(name)
    source = next(each for each in sample(name, PER_STYLE) if judge.kind(each) == "faulty")
    verdicts = [check(style, source, **mutants.WAYS[w]) for w in ("numpy", "jax", "batch")]
    assert len({(verdict.status, verdict.causes) for verdict in verdicts}) == 1
