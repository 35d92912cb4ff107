"""Faults that lie outside the probes' range, or that an exact critic hides."""

import numpy as np
import pytest
from scipy.special import softmax

import tabpg
from tests.checks.planted import gae, logp

CLIPPED = "extremes-clipped"


def td_errors(b):
    return b.rewards + b.gamma * b.next_values * ~b.terminated - b.values


def in_chunks(size):
    def advantages(b):
        delta = td_errors(b)
        for t in reversed(range(delta.shape[1] - 1)):
            if (t + 1) % size:
                delta[:, t] += b.gamma * b.lam * ~b.done[:, t] * delta[:, t + 1]
        return delta

    return advantages


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_sum_in_chunks_is_not_gae(layout):
    assert tabpg.check_advantages(in_chunks(32), "gae", layout).causes == ("sum-cut-short",)
    assert tabpg.check_advantages(in_chunks(32), layout=layout).status == "correct"
    assert tabpg.check_advantages(in_chunks(1000), "gae", layout).status == "correct"


def test_an_accepted_clip_hides_no_sum_in_chunks():
    def clipped(size):
        return tabpg.check_advantages(lambda b: in_chunks(size)(b).clip(-15, 15), "gae")

    assert clipped(32).causes == ("sum-cut-short",)
    assert (clipped(1000).status, clipped(1000).variants) == ("variant", (CLIPPED,))


def test_a_long_episode_may_lose_the_last_step_of_its_row():
    def advantages(b):
        delta = td_errors(b)
        delta[:, -1] = 0
        for t in reversed(range(delta.shape[1] - 1)):
            delta[:, t] += b.gamma * b.lam * ~b.done[:, t] * delta[:, t + 1]
        return delta

    verdict = tabpg.check_advantages(advantages, "gae", "packed")
    assert (verdict.status, verdict.variants) == ("variant", ("last-step-dropped",))


def test_a_mean_over_the_width_is_still_a_scale():
    verdict = tabpg.check_advantages(lambda b: gae(b) / b.rewards.shape[1], "gae")
    assert (verdict.status, verdict.scale_name) == ("scaled", "1/T")


def test_code_that_refuses_long_rows_is_told_that_they_were_not_tried():
    def advantages(b):
        assert b.rewards.shape[1] < 20
        return gae(b)

    verdict = tabpg.check_advantages(advantages, "gae")
    assert verdict.status == "correct"
    assert "an episode of 72 steps, on which it fails" in verdict.not_exercised


@pytest.mark.parametrize("field", ["rewards", "values"])
@pytest.mark.parametrize("expect", ["unbiased", "gae"])
def test_a_zero_is_no_padding(field, expect):
    verdict = tabpg.check_advantages(lambda b: gae(b) * (b[field] != 0), expect)
    assert verdict.causes == ("zero-taken-for-padding",)


@pytest.mark.parametrize(
    "clipped",
    [
        lambda b: gae(b).clip(max=20),
        lambda b: gae(b).clip(min=-20),
        lambda b: gae(b) * (abs(b.values) < 50),
    ],
)
def test_a_clip_beyond_the_probes_is_a_practice(clipped):
    verdict = tabpg.check_advantages(clipped, "gae")
    assert (verdict.status, verdict.variants) == ("variant", (CLIPPED,))
    assert tabpg.check_advantages(clipped, "gae", strict=True).causes == (CLIPPED,)
    assert not tabpg.check_advantages(clipped, gae).ok


@pytest.mark.parametrize(("bound", "is_seen"), [(5, True), (20, False)])
def test_a_clamp_on_the_logits(bound, is_seen):
    def loss(logits, b):
        return -(logp(logits.clip(-bound, bound), b) * b.advantages).sum()

    verdict = tabpg.check_loss(loss, layout="episode")
    assert verdict.ok and (CLIPPED in verdict.variants) == is_seen


def ppo_with_ratios_within(low, high):
    def loss(logits, b):
        ratio = np.exp(logp(logits, b) - b.old_logp).clip(low, high)
        return -np.minimum(ratio * b.advantages, ratio.clip(0.8, 1.2) * b.advantages).sum()

    return loss


@pytest.mark.parametrize(
    ("low", "high", "is_seen"), [(0.2, np.inf, True), (0, 20, True), (1e-8, 1e8, False)]
)
def test_a_clamp_on_the_ratio(low, high, is_seen):
    loss, plain = ppo_with_ratios_within(low, high), ppo_with_ratios_within(0, np.inf)
    verdict = tabpg.check_loss(loss, "ppo", layout="episode")
    assert verdict.ok and (CLIPPED in verdict.variants) == is_seen
    assert tabpg.check_loss(loss, plain, layout="episode").ok != is_seen


@pytest.mark.parametrize(
    ("constant", "centre", "cause"),
    [
        (-1, 1, "wrong-old-log-probability"),
        (np.log(2 * np.pi), 1, "wrong-old-log-probability"),
        (0, 0, "wrong-clip-range"),
    ],
)
def test_a_first_ratio_outside_the_clip(constant, centre, cause):
    def loss(logits, b):
        ratio = np.exp(logp(logits, b) + constant - b.old_logp)
        clipped = ratio.clip(centre - 0.2, centre + 0.2)
        return -np.minimum(ratio * b.advantages, clipped * b.advantages).sum()

    assert tabpg.check_loss(loss, "ppo", layout="episode").causes == (cause,)


@pytest.mark.peers
def test_whitening_that_takes_in_the_padding():
    def loss(logits, b):
        scored = logits.log_softmax(-1).gather(-1, b.actions[..., None])[..., 0]
        ratio, whitened = (scored - b.old_logp).exp(), b.advantages - b.advantages.mean()
        whitened = whitened / b.advantages.std()
        return -((ratio * whitened).minimum(ratio.clamp(0.8, 1.2) * whitened) * b.mask).sum()

    assert tabpg.check_loss(loss, "ppo", backend="torch").causes == ("depends-on-padding",)


@pytest.mark.parametrize(("least", "is_seen"), [(-2, True), (-5, False)])
def test_a_clamp_on_the_deviation(least, is_seen):
    def loss(outputs, b):
        mean, log_std = outputs[0], outputs[1].clip(least, 2)
        surprise = ((b.raw_actions - mean) / np.exp(log_std)) ** 2 / 2 + log_std
        return (surprise.sum(-1) * b.advantages).sum()

    verdict = tabpg.check_loss(loss, layout="episode", distribution="normal")
    assert verdict.ok and (CLIPPED in verdict.variants) == is_seen


@pytest.mark.parametrize(
    ("probabilities", "causes"),
    [
        (lambda theta: softmax(theta, axis=1), ()),
        (lambda theta: softmax(theta, axis=0), ("wrong-score",)),
        (np.exp, ("wrong-score",)),
    ],
)
def test_centred_weights_hide_no_wrong_score(probabilities, causes):
    def gradient(theta, b):
        weights, states = (td_errors(b) * b.gamma**b.t)[b.mask], b.states[b.mask]
        scores = np.eye(theta.shape[1])[b.actions[b.mask]] - probabilities(theta)[states]
        total = np.zeros_like(theta)
        np.add.at(total, states, weights[:, None] * scores)
        return total / len(b.rewards)

    assert tabpg.check_gradient(gradient).causes == causes


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_sum_along_the_wrong_axis(layout):
    assert not tabpg.check_advantages(in_chunks(1000), layout=layout, time_major=True).ok


def test_a_baseline_from_other_rows_is_sound():
    def advantages(b):
        return gae(b) - np.roll(td_errors(b), 1, axis=0) * (len(b.rewards) > 1)

    assert tabpg.check_advantages(advantages, layout="packed").ok


@pytest.mark.parametrize("bootstraps", [True, False])
def test_targets_bootstrap_if_the_advantages_do(bootstraps):
    def pair(b):
        targets = b.bootstrapped_rewards if bootstraps else b.rewards.copy()
        for t in reversed(range(targets.shape[1] - 1)):
            targets[:, t] += b.gamma * ~b.done[:, t] * targets[:, t + 1]
        return gae(b), targets

    causes = () if bootstraps else ("time-limit-as-termination",)
    assert tabpg.check_advantages(pair, "gae").causes == causes


@pytest.mark.peers
@pytest.mark.parametrize(
    ("critic_loss", "causes"),
    [
        (lambda errors, mask: (errors**2 * mask).mean(), ()),
        (lambda errors, mask: (errors**2).mean(), ("padding-in-loss",)),
        (lambda errors, mask: (errors * mask).mean() ** 2, ("wrong-critic-gradient",)),
    ],
)
def test_a_critics_loss(critic_loss, causes):
    def loss(logits, b):
        scored = logits.log_softmax(-1).gather(-1, b.actions[..., None])[..., 0]
        targets = (b.rewards + b.gamma * b.next_values * ~b.terminated).detach()
        policy_loss = -(scored * b.advantages.detach() * b.mask).mean()
        return policy_loss + critic_loss(b.values - targets, b.mask)

    assert tabpg.check_loss(loss, attached=True, backend="torch").causes == causes


@pytest.mark.parametrize("batch", [None, 4])
def test_an_update_that_waits_for_a_good_batch(batch):
    assert not tabpg.check_advantages(lambda b: gae(b) * (b.rewards.sum() > 0), batch=batch).ok


@pytest.mark.parametrize(
    ("pick", "causes"), [(np.minimum, ()), (np.maximum, ("max-for-min-in-clip",))]
)
def test_a_baseline_inside_the_clip(pick, causes):
    def loss(logits, b):
        ratio, advantages = np.exp(logp(logits, b) - b.old_logp), b.advantages.clip(-50, 50) - 0.5
        gains = pick(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return ((b.values - b.rewards) ** 2 / 2 - gains).sum()

    assert tabpg.check_loss(loss, layout="episode").causes == causes


@pytest.mark.parametrize(("sign", "causes"), [(1, ()), (-1, ("flipped-entropy-sign",))])
def test_a_sampled_entropy_bonus(sign, causes):
    def loss(logits, b):
        new = logp(logits, b)
        return (sign * 0.01 * new**2 / 2 - new * b.advantages).sum()

    assert tabpg.check_loss(loss, layout="episode", entropy=0.01).causes == causes


def test_a_baseline_inside_the_clip_and_a_sampled_bonus_outside():
    def loss(logits, b):
        new, advantages = logp(logits, b), b.advantages - 0.5
        ratio = np.exp(new - b.old_logp)
        gains = np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return (0.01 * new**2 / 2 - gains).sum()

    assert tabpg.check_loss(loss, layout="episode", entropy=0.01).ok


def test_a_numpy_loss_that_narrows_its_logits_is_refused():
    def loss(logits, b):
        return -(logp(logits.astype(np.float32), b) * b.advantages).sum()

    verdict = tabpg.check_loss(loss, layout="episode", backend="numpy")
    assert verdict.status == "invalid" and "float64" in str(verdict)
