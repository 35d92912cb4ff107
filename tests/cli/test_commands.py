import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tabpg
from tabpg.cli.main import run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = run(line.split())
        out, err = capsys.readouterr()
        return status, out, [line for line in err.splitlines() if "Compiling" not in line]

    return call


def answer(cli, line):
    status, out, err = cli(f"{line} --json")
    assert (status, err) == (0, [])
    return json.loads(out)


def test_compare_gives_the_truth_and_a_row_per_estimator(cli):
    result = answer(cli, "compare short-corridor -e reinforce -e gae:lam=0.5 -n 1e4")
    assert result["J"] == pytest.approx(-12)
    assert result["gradient"] == pytest.approx([2, -2])
    assert result["objective"] == "episodic, gamma = 1"
    assert [(row["name"], row["n"]) for row in result["estimators"]] == [
        ("reinforce", 10_000),
        ("gae:lam=0.5", 10_000),
    ]


def test_taxi_keeps_its_time_limit_unless_it_is_lifted(cli):
    assert answer(cli, "solve gym:Taxi-v4")["J"] == pytest.approx(-336.84, abs=0.005)
    assert answer(cli, "solve gym:Taxi-v4 --horizon none")["J"] == pytest.approx(-384.80, abs=0.005)


def test_overrides_and_theta_reach_the_solver(cli):
    np.save("theta.npy", [np.log(19), 0])
    assert answer(cli, "solve short-corridor --theta theta.npy")["J"] == pytest.approx(-44.2105263)
    assert answer(cli, "solve short-corridor --start 2")["J"] == pytest.approx(-6)
    assert answer(cli, "solve short-corridor --horizon 2 --gamma 0.5")["J"] == pytest.approx(-1.5)
    assert answer(cli, "solve cliff-walking --optimal")["J"] == pytest.approx(-13)
    assert answer(cli, "solve gridworld-5x5 --average")["objective"] == "average reward"


def test_list_and_show(cli):
    assert "short-corridor" in cli("list")[1]
    assert "time limit" in cli("show gym:FrozenLake-v1 --save lake.toml")[1]
    assert tabpg.load("lake.toml") == tabpg.load("gym:FrozenLake-v1")


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"PNG"), ("svg", b"svg"), ("pdf", b"PDF")])
def test_compare_draws_to_a_file(cli, tmp_path, suffix, magic):
    assert cli(f"compare -n 100 --plot figure.{suffix}")[0] == 0
    assert magic in (tmp_path / f"figure.{suffix}").read_bytes()[:300]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare short-coridor", "Did you mean 'short-corridor'"),
        ("compare missing.csv", "missing.csv"),
        ("compare gym:Nope-v0", "Nope"),
        ("compare -e reinforse", "Did you mean 'reinforce'"),
        ("compare -n 0", "n is 0"),
        ("compare -n many", "not a whole number"),
        ("compare -n 1,5", "not a whole number"),
        ("compare --gamma nan", "gamma is nan"),
        ("compare --gamma 1.5", "from 0 to 1"),
        ("compare --horizon -3", "horizon is -3"),
        ("compare --horizon 5 --average", "no horizon"),
        ("solve forest --average --gamma 0.5", "no discount"),
        ("compare --seed -1", "seed is -1"),
        ("compare --threads 0", "threads is 0"),
        ("compare --plot figure.bmp", ".png"),
        ("compare --plot nowhere/figure.png", "does not exist"),
        ("compare --csv /", "is a folder"),
        ("compare --csv both.png --plot ./both.png", "both name"),
        ("compare -e ~nouser/x.py:f", "no file"),
        ("compare --theta extreme.npy", "never end"),
        ("compare --theta nan.npy", "finite"),
        ("compare --theta long.npy", "shape"),
        ("compare gridworld-5x5 --gamma 1", "Set a horizon"),
        ("solve bad.csv", "sum to 0.9"),
        ("solve", "Missing argument"),
        ("solv", "No such command"),
    ],
)
def test_bad_input_gets_one_clear_line(cli, tmp_path, line, message):
    for name, theta in {"extreme": [1000, -1000], "nan": [np.nan, 0], "long": [0, 0, 0]}.items():
        np.save(name, theta)
    (tmp_path / "bad.csv").write_text("state,action,next_state,probability,reward\na,go,b,0.9,1\n")
    status, out, err = cli(line)
    assert (status, out, len(err)) == (2, "", 1)
    assert message in err[0]


@pytest.mark.parametrize(
    "line",
    [
        "solve typo.csv",
        "solve typo.csv --optimal",
        "show typo.csv",
        "compare typo.csv -n 10 -e reinforce",
    ],
)
def test_a_models_notes_are_in_each_answer_once(cli, tmp_path, line):
    write_csv(tmp_path / "typo.csv", [*MACHINE, "new,idle,wornn,1,0"])
    notes = tabpg.load("typo.csv").notes
    assert [cli(line)[1].count(note) for note in notes] == [1] * 4
    assert [answer(cli, line)["notes"].count(note) for note in notes] == [1] * 4


@pytest.mark.parametrize(
    "line",
    [
        "compare a.csv --csv a.csv",
        "compare a.csv --csv sub/../a.csv",
        "compare a.csv --csv soft.csv",
        "compare soft.csv --csv hard.csv",
        "compare a.csv --theta theta.txt --csv theta.txt",
        "compare a.csv -e mine.py:f --csv mine.py",
        "compare a.csv -e mine.py:f --csv its_neighbour.py",
        "solve a.csv --plot soft.png",
        "report a.csv --out soft.html",
        "show a.npz --save a.npz",
        "train a.npz --out a.npz",
        "train a.csv --theta run.npz:0 --out run.npz",
    ],
)
def test_no_output_overwrites_an_input(cli, tmp_path, line, monkeypatch):
    monkeypatch.delitem(sys.modules, "its_neighbour", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write_csv(tmp_path / "a.csv", MACHINE)
    tabpg.save(tabpg.load("a.csv"), "a.npz")
    np.savetxt("theta.txt", np.zeros((2, 2)))
    np.savez("run.npz", theta=np.zeros((2, 2, 2)))
    (tmp_path / "mine.py").write_text("from its_neighbour import f")
    (tmp_path / "its_neighbour.py").write_text("f = lambda batch: batch.rewards")
    (tmp_path / "sub").mkdir()
    (tmp_path / "hard.csv").hardlink_to("a.csv")
    for suffix in "csv", "png", "html":
        (tmp_path / f"soft.{suffix}").symlink_to("a.csv")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    status, out, err = cli(line)
    assert (status, out) == (2, "") and "would overwrite the input" in err[0]
    assert before == {path: path.read_bytes() for path in before}


def test_json_holds_a_name_that_is_not_valid_unicode(cli):
    tabpg.save(tabpg.garnet(2, name="a\udcffb", state_names=["\ud800", "é"]), "odd.npz")
    shown = answer(cli, "show odd.npz")
    assert (shown["name"], shown["state_names"]) == ("a\\udcffb", ["\\ud800", "é"])


def test_names_stay_text_in_a_terminal(cli):
    names = ["[red]x", "\x1b[31mred", "=1+1"]
    tabpg.save(tabpg.garnet(3, 2, 2, state_names=names), "named.npz")
    out = cli("solve named.npz")[1]
    assert "[red]x" in out and "=1+1" in out and "\\x1b[31mred" in out and "\x1b" not in out


def test_help_and_list_import_no_numerical_library():
    script = (
        "import sys; from tabpg.cli.main import run; run(['--help']); run(['list']);"
        "assert not {'numpy', 'scipy', 'numba', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_run_shows_a_bar_and_ctrl_c_stops_it():
    import pty

    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "tabpg", "compare", "-e", "reinforce", "-n", "1e12"]
    environment = {"TERM": "xterm", "NUMBA_CACHE_DIR": os.environ.get("NUMBA_CACHE_DIR", "")}
    with subprocess.Popen(command, stderr=follower, env=environment) as process:
        try:
            with open(follower, "rb"):
                pass
            with open(leader, "rb", buffering=0) as terminal:
                shown = b""
                while b"0%" not in shown:
                    shown += terminal.read(1000)
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 130
        finally:
            process.kill()


def test_a_table_prints_under_a_windows_code_page():
    command = [sys.executable, "-m", "tabpg", "list"]
    output = subprocess.check_output(command, env={"PYTHONIOENCODING": "cp1252"})
    assert "─" in output.decode("utf-8")


MACHINE = ["new,run,worn,1,1", "new,fix,new,1,0", "worn,fix,new,1,-1", "worn,run,worn,1,-2"]


def write_csv(path, rows):
    path.write_text("\n".join(["state,action,next_state,probability,reward", *rows]))


def test_trained_parameters_follow_their_names_when_a_csv_file_is_sorted(cli, tmp_path):
    write_csv(tmp_path / "first.csv", MACHINE)
    write_csv(tmp_path / "sorted.csv", [MACHINE[index] for index in (2, 3, 1, 0)])
    write_csv(tmp_path / "other.csv", [row.replace("worn", "old") for row in MACHINE])
    run = answer(cli, "train first.csv -e exact --seeds 2 --updates 5 --out run.npz")
    (tmp_path / "run.json").write_text(json.dumps(run))
    for saved in ("run.npz:1", "run.json:1"):
        assert answer(cli, f"solve sorted.csv --theta {saved}")["J"] == pytest.approx(
            run["J"][1][-1]
        )
        assert "no parameters for 'old'" in cli(f"solve other.csv --theta {saved}")[2][0]


def test_a_csv_models_assumed_start_and_likely_slips_are_stated(cli, tmp_path):
    write_csv(tmp_path / "slip.csv", [*MACHINE, "new,idle,wornn,1,0"])
    shown = cli("show slip.csv")[1]
    assert '"wornn" a slip for "worn"' in shown and "start is uniform" in shown
    assert "start is uniform" not in cli("show slip.csv --start new")[1]


def test_compare_takes_a_users_function_and_alternatives(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def myopic(batch):\n    return batch.rewards\n")
    rows = answer(cli, "compare forest --horizon 3 -e mine.py:myopic -e gae:lam={0,1} -n 50")
    assert [row["verdict"] for row in rows["estimators"]] == ["biased", "unbiased", "unbiased"]


def test_train_takes_a_users_function(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def myopic(batch):\n    return batch.rewards\n")
    found = answer(cli, "train forest --horizon 3 -e mine.py:myopic --updates 2 --seeds 2")
    mdp = tabpg.load("forest", horizon=3)
    assert found["J"] == tabpg.train(mdp, None, lambda b: b.rewards, updates=2, seeds=2).J.tolist()
