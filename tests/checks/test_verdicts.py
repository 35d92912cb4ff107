import json
import subprocess
import sys

import numpy as np
import pytest

import tabpg
from tabpg.checks.api import check_collector
from tests.checks.planted import gae, returns


def test_an_exception_keeps_the_users_traceback_and_no_other():
    def broken(b):
        return b.rewards[10_000]

    verdict = tabpg.check_advantages(broken)
    assert verdict.status == "invalid" and isinstance(verdict.error, IndexError)
    assert "b.rewards[10_000]" in verdict.traceback and verdict.traceback.count("File") == 1
    with pytest.raises(AssertionError, match="IndexError") as raised:
        verdict.assert_ok()
    assert raised.value.__cause__ is verdict.error


def test_an_edit_in_place_is_reported_and_is_no_fault():
    def in_place(b):
        b.values[:] -= b.rewards + b.gamma * b.next_values * ~b.terminated
        return -b.values

    verdict = tabpg.check_advantages(in_place)
    assert verdict.status == "correct" and verdict.mutated == ("values",)
    assert "mutates" in str(verdict) and not tabpg.check_advantages(gae).mutated


@pytest.mark.parametrize("layout", ["flat", "episode"])
def test_code_that_wants_a_row_axis_gets_one(layout):
    def with_rows(b):
        _, _ = b.rewards.shape
        return gae(b)

    assert tabpg.check_advantages(with_rows, "gae", layout).status == "correct"


def test_a_verdict_is_the_same_every_time_and_is_json():
    first, second = (tabpg.check_advantages(lambda b: np.tanh(gae(b)), "gae") for _ in range(2))
    assert json.dumps(first.to_dict()) == json.dumps(second.to_dict())
    assert not first and "Smallest failing episode" in first._repr_html_()


def test_the_users_text_stays_text():
    def hostile(b):
        raise ValueError("<b>\x1b[2J")

    verdict = tabpg.check_advantages(hostile)
    assert "\x1b" not in str(verdict) and "<b>" not in verdict._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expect": "gea"}, "Did you mean 'gae'"),
        ({"expect": "ppo"}, "describes a loss"),
        ({"layout": "ragged"}, "layout is 'ragged'"),
        ({"allow": ["token_men"]}, "Did you mean 'token-mean'"),
        ({"group": 1}, "at least 2"),
        ({"group": 10**6}, "up to 4,096"),
        ({"group": 4, "batch": 6}, "multiple"),
        ({"group": 4, "layout": "episode"}, "can't hold a group"),
        ({"gamma": 1.5}, "from 0 to 1"),
        ({"entropy": 0.1}, "no keyword 'entropy'"),
        ({"max_steps": 5}, "Give mdp too"),
        ({"mdp": tabpg.MDP(np.ones((1, 1, 1)), [1.0]), "truncation": False}, "never end"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tabpg.TabpgError, match=message):
        tabpg.check_advantages(gae, **options)


def test_a_default_check_compiles_nothing():
    script = (
        "import tabpg.checks.api\nfrom numba.core import event\n"
        "with event.install_recorder('numba:compiler_lock') as seen:\n"
        "    assert not tabpg.check_advantages(lambda b: b.rewards).ok\n"
        "assert not seen.buffer"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def collector(slip=None, envs=2, steps=60):
    def collect(make_env, values, gamma, lam):
        rng, rows = np.random.default_rng(0), []
        for env in (make_env() for _ in range(envs)):
            state, deltas, ends = env.reset()[0], [], []
            for _ in range(steps):
                after, reward, terminated, truncated, _ = env.step(rng.integers(3))
                following = env.reset()[0] if terminated or truncated else after
                ahead = values[following if slip == "bootstrap-from-reset-state" else after]
                stops = terminated or (truncated and slip == "time-limit-as-termination")
                deltas.append(reward + gamma * ahead * (not stops) - values[state])
                ends.append(terminated or truncated)
                state = following
            for t in reversed(range(steps - 1)):
                deltas[t] += gamma * lam * (not ends[t]) * deltas[t + 1]
            rows.append(deltas)
        return np.array(rows)

    return collect


@pytest.mark.parametrize("slip", [None, "time-limit-as-termination", "bootstrap-from-reset-state"])
def test_a_collector_is_checked_on_the_steps_that_it_took(slip):
    verdict = check_collector(collector(slip))
    assert verdict.causes == ((slip,) if slip else ()) and verdict.ok == (slip is None)


def test_a_collector_must_take_enough_steps_and_account_for_them():
    assert check_collector(collector(envs=1, steps=1)).status == "inconclusive"
    assert check_collector(lambda *given: collector()(*given)[:, 1:]).status == "invalid"
    assert check_collector(lambda *given: returns).status == "invalid"
