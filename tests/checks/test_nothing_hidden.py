"""A practice, an allowed fault or a state must not let another fault pass unseen."""

import gymnasium
import numpy as np
import pytest

import tabpg
from tests.checks.planted import gae, logp
from tests.checks.test_algorithms import vtrace
from tests.checks.test_verdicts import collector

FAULT = "time-limit-as-termination"


@pytest.mark.parametrize(("power", "causes"), [(0, ()), (1, ()), (3, ("wrong-regulariser",))])
def test_a_kl_term_is_judged_on_stale_data_beside_a_practice(power, causes):
    def loss(logits, b):
        new = logp(logits, b)
        ratio, k1 = np.exp(new - b.old_logp), new - b.ref_logp
        # The gradient of this is ratio**power times k1, on the score.
        penalty = ratio**power * (k1 - 1 / power) / power if power else k1**2 / 2
        return (0.1 * penalty - ratio * b.advantages).sum()

    verdict = tabpg.check_loss(loss, layout="episode", kl=0.1)
    assert (verdict.causes, verdict.variants) == (causes, ("gamma-t-dropped",))


@pytest.mark.parametrize("faults", [(), (FAULT,)])
def test_a_pair_that_is_allowed_to_be_swapped_is_still_checked(faults):
    def swapped(b):
        return gae(b, *faults) + b.values, gae(b, *faults)

    verdict = tabpg.check_advantages(swapped, "gae", allow="swapped-outputs")
    assert (verdict.causes, verdict.variants) == (faults, ("swapped-outputs",))


@pytest.mark.parametrize("fault", [None, FAULT])
def test_so_is_a_collectors(fault):
    def swapped(make_env, values, gamma, lam):
        visited = []

        class Noted(gymnasium.Wrapper):
            def step(self, action):
                visited.append(self.env.observation)
                return self.env.step(action)

        advantages = collector(fault)(lambda: Noted(make_env()), values, gamma, lam)
        return advantages + values[visited].reshape(advantages.shape), advantages

    verdict = tabpg.check_collector(swapped, allow="swapped-outputs")
    assert verdict.variants == ("swapped-outputs",)
    assert verdict.causes == ((fault,) if fault else ())


def test_a_state_does_not_let_a_missing_ratio_pass():
    rng = np.random.default_rng(0)

    def noisy(b):
        return gae(b) + 0.01 * rng.normal()

    assert tabpg.check_advantages(noisy, n=2000).status == "correct"
    verdict = tabpg.check_advantages(noisy, n=2000, off_policy=True)
    assert verdict.status == "inconclusive" and "use of the ratio" in verdict.notes[0]


def test_what_an_allowed_fault_hides_is_listed():
    def one_flag(b):
        b.terminated = b.done
        return vtrace(trace_power=2)(b)[0]

    verdict = tabpg.check_advantages(one_flag, "vtrace", "packed", allow=FAULT)
    assert "the ratios inside its trace" in " ".join(verdict.not_exercised)
