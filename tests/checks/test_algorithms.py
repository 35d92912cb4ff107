"""Published ways to compute advantages, standard practice, and the faults that each could hide."""

import numpy as np
import pytest

import tabpg
from tests.checks.blind import pieces as p
from tests.checks.planted import gae, grouped, returns


def whitened(x, b):
    return (x - x[b.mask].mean()) / (x[b.mask].std(ddof=1) + 1e-8)


def n_step(b, n, dead="terminated", stop="done"):
    ahead = b.gamma * b.next_values * ~b[dead]
    out = b.rewards + ahead
    last = np.arange(out.shape[1]) == out.shape[1] - 1
    for _ in range(n - 1):
        out = b.rewards + np.where(b[stop] | last, ahead, b.gamma * p.following(out))
    return out


@pytest.mark.parametrize("n", [1, 3, 5])
def test_the_n_of_an_n_step_return_is_found(n):
    verdict = tabpg.check_advantages(lambda b: n_step(b, n), "n-step", "packed")
    assert verdict.status == "correct" and f"{n}-step" in verdict.target
    assert tabpg.check_advantages(lambda b: n_step(b, n) - b.values).status == "correct"


@pytest.mark.parametrize("expect", ["n-step", "unbiased"])
def test_an_n_step_return_has_the_same_faults_as_any_other(expect):
    verdict = tabpg.check_advantages(lambda b: n_step(b, 3, dead="done"), expect, "packed")
    assert verdict.causes == ("time-limit-as-termination",)


def test_a_leak_that_is_no_recursion_is_found_though_its_mean_is_right():
    def three_errors(b):
        delta = p.td_errors(b)
        return delta + b.gamma * p.following(delta + b.gamma * p.following(delta))

    verdict = tabpg.check_advantages(three_errors, layout="packed")
    assert verdict.causes == ("depends-on-other-episode",)
    assert "takes γ of the next episode's first reward" in verdict.explanation


@pytest.mark.parametrize("decay", [-0.5, 1.3])
def test_a_trace_that_is_no_mixture_of_returns_fails_though_its_mean_is_right(decay):
    verdict = tabpg.check_advantages(lambda b: p.backward_sum(p.td_errors(b), decay * ~b.done))
    assert verdict.causes == ("wrong-coefficient",) and verdict.bias == 0


def test_a_lambda_return_is_told_its_name():
    assert tabpg.check_advantages(lambda b: gae(b) + b.values, "lambda-return").status == "correct"
    verdict = tabpg.check_advantages(lambda b: gae(b) + b.values, "gae")
    assert "pass expect='lambda-return'" in verdict.explanation


def vtrace(power=1, cap=1.0, trace_power=None, floors=(0, 0)):
    def fn(b):
        ratio = np.exp(b.logp - b.old_logp)
        rho, c = np.minimum(ratio**power, cap), np.minimum(ratio ** (trace_power or power), 1)
        rho, c = np.maximum(rho, floors[0]), np.maximum(c, floors[1])
        correction = p.backward_sum(rho * p.td_errors(b), b.gamma * b.lam * c * ~b.done)
        ahead = b.gamma * p.following(correction) * ~b.done
        return rho * (p.td_errors(b) + ahead), correction + b.values

    return fn


@pytest.mark.parametrize("cap", [1.0, 2.0])
def test_vtrace_passes_with_its_caps(cap):
    verdict = tabpg.check_advantages(vtrace(cap=cap), "vtrace", "packed")
    assert verdict.status == "correct" and f"capped at {cap:g} on δ" in verdict.target


@pytest.mark.parametrize("fn", [vtrace(floors=(0.1, 0)), vtrace(floors=(0, 0.2)), vtrace(cap=20)])
def test_a_bound_on_vtraces_far_ratios_is_a_practice(fn):
    assert tabpg.check_advantages(fn, "vtrace", "packed").variants == ("extremes-clipped",)
    assert tabpg.check_advantages(fn, "vtrace", "packed", strict=True).status == "wrong"


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (vtrace(2), "importance-ratio-squared"),
        (vtrace(-1), "importance-ratio-inverted"),
        (gae, "importance-ratio-missing"),
        (vtrace(trace_power=2), "wrong-ratio-weight"),
    ],
)
def test_a_faulty_ratio_shows_only_off_policy(fn, cause):
    assert tabpg.check_advantages(fn).ok
    assert tabpg.check_advantages(fn, "gae", off_policy=True).causes == (cause,)


def test_reinforce_plus_plus_has_its_kl_in_the_reward():
    def fn(b, beta=0.05):
        rewards = b.rewards - beta * (b.old_logp - b.ref_logp) * b.mask
        return whitened(p.backward_sum(rewards, b.gamma * ~b.done), b)

    verdict = tabpg.check_advantages(fn, "reinforce++", kl=0.05)
    assert verdict.status == "correct" and "per-sequence KL" in verdict.target
    flipped = tabpg.check_advantages(lambda b: fn(b, -0.05), "reinforce++", kl=0.05)
    assert flipped.causes == ("flipped-kl-sign",)
    assert not tabpg.check_advantages(returns, "reinforce++").ok


def test_the_bias_of_whitening_is_that_of_every_batch_and_falls_with_its_size():
    verdicts = [tabpg.check_advantages(lambda b: whitened(gae(b), b), batch=k) for k in (2, 32)]
    assert all(each.variants == ("whitened-advantages",) and each.exact for each in verdicts)
    assert verdicts[0].bias > 5 * verdicts[1].bias > 0 and "prompt" not in str(verdicts[0])
    bandit = tabpg.MDP.from_outcomes([(0, a, 1, 1, r) for a, r in enumerate([0, 1, 5])], gamma=1)
    verdict = tabpg.check_advantages(lambda b: whitened(b.rewards, b), mdp=bandit, batch=2)
    # Of two rewards that differ, the larger gets 1/√2 whatever the gap.
    assert verdict.mean[0] == pytest.approx(np.array([-2, 0, 2]) / 9 / np.sqrt(2), abs=1e-7)


def brax(b, trace_stops="done"):
    keep = ~b.truncated
    later = p.backward_sum(p.td_errors(b) * keep, b.gamma * b.lam * ~b[trace_stops])
    return whitened((p.td_errors(b) + b.gamma * p.following(later) * ~b.done) * keep, b)


def test_several_practices_at_once_are_each_named():
    verdict = tabpg.check_advantages(brax, "gae", "packed")
    practices = {"truncated-step-dropped", "td-on-lambda-return", "whitened-advantages"}
    assert verdict.status == "variant" and set(verdict.variants) == practices
    assert not tabpg.check_advantages(lambda b: brax(b, "truncated"), "gae", "packed").ok


@pytest.mark.parametrize("dropped", ["truncated", "last"])
def test_a_dropped_step_hides_no_fault(dropped):
    def fn(b):
        keep = ~b.truncated if dropped == "truncated" else p.following(b.mask)
        return p.backward_sum(p.td_errors(b) * keep, b.gamma * b.lam)

    verdict = tabpg.check_advantages(fn, "gae", "packed")
    assert verdict.causes == ("trace-through-end",)
    assert verdict.variants == (f"{dropped}-step-dropped",)


def test_a_padded_rows_last_column_is_no_edge_of_a_rollout():
    verdict = tabpg.check_advantages(lambda b: gae(b) * p.following(b.mask | True), "gae")
    assert verdict.status == "wrong" and "last column" in verdict.explanation


def test_grpo_passes_only_under_its_own_name():
    def fn(b):
        return grouped(b, std=True, length=True)

    assert "This is GRPO as published; pass expect='grpo'" in str(tabpg.check_advantages(fn))
    verdict = tabpg.check_advantages(fn, "grpo")
    assert verdict.status == "correct" and "GRPO as published is biased" in str(verdict)


def standardised(divide, dtype=float):
    def fn(b):
        scores = p.scores_by_prompt(b).astype(dtype)
        centred = scores - scores.mean(1, keepdims=True)
        return p.per_token(b, centred / divide(scores.std(1, keepdims=True)))

    return fn


@pytest.mark.parametrize(
    ("fn", "causes"),
    [
        (standardised(lambda s: s + 1e-6), ()),
        (standardised(lambda s: s + 3e-3), ()),
        (standardised(lambda s: np.sqrt(s**2 + 1e-5)), ()),
        (standardised(lambda s: np.maximum(s, 1e-3)), ("close-rewards-distorted",)),
        (standardised(lambda s: np.where(s > 1e-3, s, np.inf)), ("close-rewards-distorted",)),
        (standardised(lambda s: s + 1e-6, np.float32), ("signal-from-tied-rewards",)),
    ],
)
def test_only_an_epsilon_may_change_the_weights_of_a_close_group(fn, causes):
    assert tabpg.check_advantages(fn, "grpo", group=7).causes == causes


def test_a_cut_answer_keeps_its_reward_so_far():
    def fn(b):
        b.rewards[b.truncated.any(1)] = 0
        return grouped(b)

    verdict = tabpg.check_advantages(fn, "dr-grpo")
    assert verdict.status == "wrong" and "truncated" in verdict.explanation
    assert tabpg.check_advantages(fn, "dr-grpo", truncation=False).status == "correct"


@pytest.mark.parametrize(("scale", "status"), [(None, "scaled"), (4, "scaled"), (1, "wrong")])
def test_a_scale_can_be_pinned(scale, status):
    verdict = tabpg.check_advantages(lambda b: 4 * gae(b), "gae", scale=scale)
    assert verdict.status == status
    assert verdict.ok or "is 4 times the formula's, and should be 1" in verdict.explanation


def test_a_scale_can_be_pinned_by_its_name():
    def fn(b):
        return gae(b) / b.rewards.shape[1]

    assert tabpg.check_advantages(fn, scale="1/T").ok
    with pytest.raises(tabpg.TabpgError, match="1/T"):
        tabpg.check_advantages(fn, scale="1/t!")


@pytest.mark.parametrize("expect", ["gae", "unbiased"])
def test_a_swapped_pair_is_told_so(expect):
    verdict = tabpg.check_advantages(lambda b: (gae(b) + b.values, gae(b)), expect)
    assert verdict.causes == ("swapped-outputs",)


def test_a_function_is_held_to_a_reference_of_any_kind():
    def clipped(b):
        return np.tanh(gae(b))

    assert tabpg.check_advantages(lambda b: np.tanh(p.gae(b)), clipped).status == "correct"
    assert tabpg.check_advantages(lambda b: 2 * clipped(b), clipped).scale == pytest.approx(2)
    verdict = tabpg.check_advantages(lambda b: gae(b, "bootstrap-where-both-flags"), p.gae)
    assert verdict.status == "wrong" and "A3 takes γ of V(s4), and should take 0" in str(verdict)
    with pytest.raises(tabpg.TabpgError, match="reference function in expect failed"):
        tabpg.check_advantages(gae, lambda b: 1 / 0)


def test_allowing_a_fault_in_the_ratio_excuses_none_in_the_weights():
    def loss(logits, b):
        ratio = np.exp(b.old_logp - p.taken_logp(logits, b))
        return (ratio * np.tanh(b.advantages)).sum()

    verdict = tabpg.check_loss(loss, layout="episode", allow="importance-ratio-inverted")
    assert verdict.causes == ("not-linear",)
