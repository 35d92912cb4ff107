"""Work that would not fit is refused before it allocates."""

import subprocess
import sys

import pytest

import tabpg

CAPPED = """
import resource, psutil, tabpg, numpy as np
small, even = tabpg.garnet(3, horizon=2), np.full((2, 5000), 1 / 5000)
_ = tabpg.moments(small, None, "gae").covariance
cap = psutil.Process().memory_info().vms + 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for work in (
    lambda: tabpg.solve(tabpg.garnet(2000, horizon=100_000)),
    lambda: tabpg.solve(tabpg.garnet(3000)).hessian,
    lambda: tabpg.moments(tabpg.garnet(100, horizon=20_000), None, "gae"),
    lambda: tabpg.moments(tabpg.garnet(100, horizon=10_000), None, "reinforce").variance,
    lambda: tabpg.garnet(2_000_000),
    lambda: tabpg.grid(2000),
    lambda: tabpg.compare(tabpg.garnet(500, horizon=100_000)),
    lambda: tabpg.landscape(small, None, np.broadcast_to(0.0, (10**8, 3, 4))),
    lambda: tabpg.sample(tabpg.garnet(2, actions=1000, horizon=40_000), None, "all-actions", n=2),
    lambda: tabpg.sample(tabpg.garnet(2, actions=5000), tabpg.Direct(even), "spsa", n=2),
    lambda: tabpg.rollout(tabpg.garnet(2, actions=5000, horizon=20), n=1000).probabilities,
    lambda: tabpg.train(tabpg.garnet(3000), updates=10**4, lag=10**4, record_every=10**4),
):
    try:
        work()
    except tabpg.TooLargeError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_cap_on_memory_gives_refusals_and_no_memory_error():
    printed = subprocess.check_output([sys.executable, "-c", CAPPED], text=True, timeout=120)
    assert printed.count("of memory is free") == 12


def test_step_tables_and_batches_are_refused_past_200_million_entries():
    long = tabpg.garnet(10, 20, 10, horizon=105_000)
    with pytest.raises(tabpg.TooLargeError, match=r"coefficients of gae.*1\.6 GB"):
        tabpg.moments(long, None, "gae")
    wide = tabpg.rollout(tabpg.garnet(2, actions=5000, horizon=20), n=2100)
    with pytest.raises(tabpg.TooLargeError, match=r"probabilities.*1\.6 GB"):
        _ = wide.probabilities


def test_a_failed_allocation_is_a_refusal_that_compare_can_go_on_from(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr("tabpg.verbs.routing.recursion_moments", fail)
    with pytest.raises(tabpg.TooLargeError, match="not enough free memory"):
        tabpg.moments("forest")
    (row,) = tabpg.compare("forest", None, "gae", n=9)
    assert row.moments is None and "too large" in " ".join(row.notes)

    solution = tabpg.solve("forest")
    monkeypatch.setattr("tabpg.policies.bound.BoundPolicy.table_scores", fail)
    with pytest.raises(tabpg.TooLargeError, match="not enough free memory"):
        _ = solution.policy.scores
