import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from numpy.testing import assert_array_equal

import tabpg
from tabpg.cli.main import run
from tabpg.studies.sweeps.plan import read_plan
from tabpg.verbs import estimates
from tests import naive

GRID = {"estimators": ["reinforce", "gae:lam={0,0.5},critic=1"], "gamma": [0.5, 0.9], "n": 500}


def test_each_record_is_what_compare_gives_and_pandas_reads_them(tmp_path):
    result = tabpg.sweep(["short-corridor", "frozen-lake"], seeds=2, seed=7, out=tmp_path, **GRID)
    table = pd.read_csv(tmp_path / "results.csv")
    assert len(table) == result.cells == 24 and not result.failed
    assert set(table.seed) == {7, 8} and set(table.tabpg_version) == {tabpg.__version__}
    for row in table.itertuples():
        mdp = tabpg.load(row.model, gamma=row.gamma)
        alone = tabpg.compare(mdp, None, row.estimator, n=500, seed=row.seed)[0]
        assert (row.total_variance, row.verdict) == (alone.total_variance, alone.verdict)
        assert (row.model_hash, row.episodes_needed) == (mdp.fingerprint, alone.episodes_needed)


def test_a_training_sweep_prints_medians_over_the_seeds_that_finish():
    lq, rates = tabpg.load("lq-scalar"), [1e-5, 0.004, 10.0]
    rows = tabpg.sweep({"lq": lq}, job="train", seeds=9, rate=rates, updates=5).summary().rows
    ends = [tabpg.train(lq, seeds=9, rate=rate, updates=5).J[:, -1] for rate in rates]
    finished = [J[np.isfinite(J)] for J in ends]
    assert [len(J) for J in finished[::2]] == [9, 0] and 0 < len(finished[1]) < 9
    assert [row[-3] for row in rows] == [f"{len(J)} of 9" for J in finished]
    assert [row[-2] for row in rows] == [np.median(finished[0]), np.median(finished[1]), None]


def test_a_training_cell_is_that_seeds_curve():
    options = {"updates": 6, "record_every": 3, "rate": 0.001}
    records = tabpg.sweep("short-corridor", ["reinforce", "exact"], "train", 3, **options).records
    curves = tabpg.train(tabpg.load("short-corridor"), seeds=3, **options)
    assert [row["update"] for row in records] == [0, 3, 6] * 6
    assert_array_equal([row["J"] for row in records[:9]], curves.J.ravel())


def test_a_failing_cell_is_recorded_and_the_rest_finish(tmp_path):
    for reused in (0, 1):
        result = tabpg.sweep("gridworld-5x5", ["total-return", "gae"], n=100, out=tmp_path)
        assert [row["estimator"] for row in result.failed] == ["total-return"]
        assert "may never end" in result.failed[0]["error"] and "may never end" in repr(result)
        assert (result.records[1]["verdict"], result.reused) == ("unbiased", reused)


@pytest.mark.parametrize(
    "change",
    [
        {"models": naive.tiny_model(1)},
        {"estimators": tabpg.GAE(critic=[0, 0, 1])},
        {"policy": tabpg.Softmax(np.eye(3, 2))},
        {"n": 101},
        {"seed": 1},
        {"gamma": 0.81},
        {"horizon": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_plan_reuses_nothing_stale(tmp_path, change):
    plan = {"models": naive.tiny_model(), "estimators": tabpg.GAE(critic=[0, 0, 0]), "n": 100}
    first = tabpg.sweep(**plan, out=tmp_path)
    changed = tabpg.sweep(**plan | change, out=tmp_path)
    assert changed.reused == 0
    assert changed.records[0]["total_variance"] != first.records[0]["total_variance"]
    assert list(pd.read_csv(changed.path).cell) == [changed.records[0]["cell"]]
    again = tabpg.sweep(**plan, out=tmp_path)
    assert (again.reused, again.records) == (1, first.records)


def test_a_function_that_behaves_differently_is_run_again(tmp_path):
    def reused(scale):
        def weights(batch):
            return scale * batch.rewards

        return tabpg.sweep(naive.tiny_model(), weights, n=100, out=tmp_path).reused

    assert [reused(1), reused(1), reused(2)] == [0, 1, 0]


def test_a_killed_sweep_loses_no_finished_cell_and_repeats_none(tmp_path):
    plan, cells = tmp_path / "plan.toml", tmp_path / "plan-results" / "cells"
    plan.write_text('models = "short-corridor"\nn = 100000\nseeds = 60\n')
    with subprocess.Popen([sys.executable, "-m", "tabpg", "sweep", plan]) as process:
        while process.poll() is None and len(list(cells.glob("*.json"))) < 5:
            time.sleep(0.005)
        process.kill()
    saved = {path: path.stat().st_mtime_ns for path in cells.glob("*.json")}
    assert 5 <= len(saved) < 60
    resumed = tabpg.sweep(**read_plan(plan))
    assert resumed.reused == len(saved)
    assert saved == {path: path.stat().st_mtime_ns for path in saved}
    assert resumed.records == tabpg.sweep("short-corridor", n=100_000, seeds=60).records


def test_dask_gives_the_same_bits_even_if_a_worker_is_killed(tmp_path, capsys, monkeypatch):
    import os
    import signal

    from distributed import Client, LocalCluster

    grid = {"models": ["frozen-lake", tabpg.garnet(150, gamma=0.8)], "n": 20_000, "seeds": 6}
    local = tabpg.sweep(**grid)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        executor, victims = client.get_executor(pure=False), [*client.run(os.getpid).values()][:1]

        def kill_midway(_, share):
            if share > 0.3 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        remote = tabpg.sweep(**grid, executor=executor, progress=kill_midway)
        assert not victims and remote.records == local.records

        monkeypatch.setattr(estimates, "_CHUNKS_PER_SHARD", 2)
        mdp = tabpg.load("frozen-lake")
        spread, here = (tabpg.sample(mdp, n=300_000, executor=e) for e in (executor, None))
        assert_array_equal(spread.mean, here.mean)
        assert_array_equal(spread.variance, here.variance)

        plan = tmp_path / "plan.toml"
        plan.write_text('models = "frozen-lake"\nn = 20000\n')
        assert run(["sweep", str(plan), "--json", "--dask", cluster.scheduler_address]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == [local.records[0]]


def test_a_plan_finds_models_beside_itself_and_the_command_overrides_it(tmp_path, capsys):
    tabpg.save(naive.tiny_model(), tmp_path / "=tiny.toml")
    plan = tmp_path / "plan.toml"
    plan.write_bytes('Models = ["=tiny.toml"]\r\nhorizon = [2, "none"]\r\nN = 50'.encode("utf-16"))
    assert run(["sweep", str(plan), "--gamma", "0.5"]) == 0
    table = pd.read_csv(tmp_path / "plan-results" / "results.csv")
    assert list(table.objective) == ["horizon 2, gamma = 0.5", "discounted, gamma = 0.5"]
    assert set(table.model) == {"'=tiny.toml"}
    assert "=tiny.toml" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('models = "forest"\nestimator = "gae"', "line 2: .*Did you mean 'estimators'"),
        ('models = "forest"\nrate = 0.1', "line 2: a plan for compare has no key 'rate'"),
        ('job = "trian"', "Did you mean 'train'"),
        ("n = 5", "names no models"),
        ("models = [1]", "line 1: models must be text"),
        ("models = forest", "not valid TOML"),
        ('models = "forest"\nseeds = 10000000000', "over the limit"),
        ('models = "forest"\nn = []', "empty list"),
        ('models = "forest"\nestimators = "gae:lam={0,2}"', "lam is 2"),
        ('models = "forest"\njob = "train"\nestimators = "reinforse"', "Did you mean"),
    ],
)
def test_a_bad_plan_is_refused_before_any_work(tmp_path, text, message):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(tabpg.TabpgError, match=message):
        tabpg.sweep(**read_plan(tmp_path / "plan.toml"))
    assert not (tmp_path / "plan-results").exists()


def test_someone_elses_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(tabpg.TabpgError, match="would be lost"):
        tabpg.sweep("forest", out=tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


KEYS = st.sampled_from(
    "job models estimators seeds gamma horizon average start memory exact".split()
)
VALUES = st.sampled_from(
    """2 "forest" "gae" "none" "{" "" -1 0.5 nan true [] [1,2] ["a",1] [[1]] {a=1} 2020-01-01
    "x.csv" "~nobody/x.csv" """.split()
)


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_plan_ends_in_records_or_a_clear_error(tmp_path, entries):
    entries = {"models": '"forest"', "n": "10"} | entries
    Path(tmp_path / "plan.toml").write_text("\n".join(f"{k} = {v}" for k, v in entries.items()))
    try:
        result = tabpg.sweep(**read_plan(tmp_path / "plan.toml") | {"out": None})
    except tabpg.TabpgError as error:
        assert "\n" not in str(error)
    else:
        assert result.records
