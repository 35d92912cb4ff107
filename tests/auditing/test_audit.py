"""The verdict, the ways to supply an environment, and the command, on one small script."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pytest

import tabpg
from tests.commands import run

pytestmark = pytest.mark.peers
SOURCE = (Path(__file__).parent / "reinforce.py").read_text(encoding="utf-8")
PPO = (Path(__file__).parent / "blind" / "ppo_flat.py").read_text(encoding="utf-8")
WEIGHTS = "weights.append(torch.tensor(to_go))"
OWN_ENV = """
class Maze:
    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)
    def reset(self): return None
    def step(self, action): raise SystemExit(3)
env = Maze()
"""
CHECKPOINTS = """
import glob, os, pathlib
here = pathlib.Path(__file__).parent
assert (here / "config.txt").read_text() == "rate"
for path in sorted(glob.glob("runs/*.pt"))[-1:]:
    first = torch.load(path)["update"]
"""
ROTATION = """
    os.makedirs("runs", exist_ok=True)
    torch.save({"update": update}, here / "runs" / f"new-{update:03}.pt")
    for path in sorted(glob.glob(str(here / "runs" / "*.pt")))[:-1]:
        os.remove(path)
"""
# Each audit is forked from this process, so they share its imports.
SEVERAL_AUDITS = """
import sys, torch._dynamo, tabpg.auditing.api, tabpg.auditing.watching.watch
from tabpg.cli.main import run
print([run(["audit", *words.split()]) for words in sys.argv[1:]])
"""


def edited(*pairs, source=SOURCE):
    for old, new in pairs:
        assert old in source
        source = source.replace(old, new)
    return source


def test_the_estimator_has_the_bias_of_the_formula(audit_source):
    verdict = audit_source(SOURCE, expect="reinforce")
    assert (verdict.status, verdict.variants) == ("variant", ("gamma-t-dropped",))
    mdp = tabpg.load(verdict.model, gamma=0.9)
    plain = tabpg.moments(mdp, None, tabpg.Reinforce(discount_states=False))
    assert tabpg.moments(mdp, None, verdict.estimator).mean == pytest.approx(plain.mean)
    assert verdict.bias == pytest.approx(abs(plain.bias / tabpg.solve(mdp).gradient).max())


def test_returns_that_start_a_reward_late_are_named_at_any_scale(audit_source):
    verdict = audit_source(edited(("rewards[t:]", "rewards[t + 1 :]")))
    assert verdict.causes == ("rewards-a-step-late",)
    assert "takes 1 of the next step's reward" in verdict.explanation


def test_a_faulty_estimator_gives_the_scripts_own_weights(audit_source):
    source = edited((WEIGHTS, "weights.append(torch.tensor(to_go) - np.mean(to_go))"))
    verdict = audit_source(f"import numpy as np\n{source}")
    assert verdict.causes == ("normalised-within-episode",)

    def centred(batch):
        r = batch.rewards
        to_go = np.array([r[t:] @ 0.9 ** np.arange(len(r) - t) for t in range(len(r))])
        return to_go - to_go.mean()

    mdp = tabpg.load(verdict.model, gamma=0.9)
    twin = tabpg.Custom(centred, layout="episode", max_steps=6, discount_states=False)
    assert verdict.mean == pytest.approx(tabpg.moments(mdp, None, twin).mean, rel=1e-3)
    assert audit_source(
        source.replace("np.mean(to_go)", "sum(to_go) / len(to_go)"), allow=verdict.causes
    ).ok


@pytest.mark.parametrize(
    ("changes", "algorithm", "is_biased"),
    [
        (
            [(WEIGHTS, "weights.append(torch.tensor(to_go) * 0.9 ** torch.arange(len(to_go)))")],
            "reinforce",
            False,
        ),
        ([(WEIGHTS, "weights.append(torch.full([len(to_go)], to_go[0]))")], "reinforce", False),
        (
            [
                (
                    WEIGHTS,
                    "weights.append(torch.tensor(to_go) - first)"
                    "; first = 0.9 * first + 0.1 * to_go[0]",
                )
            ],
            "reinforce",
            True,
        ),
        (
            [
                (WEIGHTS, "weights.append(torch.full([len(to_go)], sum(rewards)))"),
                ("    logits =", "    G = torch.stack([w[0] for w in weights])\n    logits ="),
                ("torch.cat(weights)", "(torch.cat(weights) - G.mean()) / (G.std() + 1e-6)"),
            ],
            "grpo",
            True,
        ),
    ],
    ids=["discounted", "whole-return", "running-baseline", "grpo"],
)
def test_a_published_variant_is_recognised(changes, algorithm, is_biased, audit_source):
    verdict = audit_source(edited(*changes))
    verdict.assert_ok()
    assert (verdict.found["algorithm"], verdict.bias > 1e-6) == (algorithm, is_biased)


def test_expect_pins_the_algorithm(audit_source):
    assert audit_source(SOURCE, expect="ppo").causes == ("other-algorithm",)
    with pytest.raises(tabpg.TabpgError, match="Did you mean 'ppo'"):
        audit_source(SOURCE, expect="pop")


@pytest.mark.parametrize("n", [2, 3])
def test_an_n_step_return_is_sound_and_is_no_gae(n, audit_source):
    ahead = f"ahead = [delta, *(args.gamma * (1 - done_buf[t]) * x for x in ahead)][:{n}]"
    changes = [("gae = torch.zeros(N)", "gae, ahead = 0, []")]
    changes.append(("adv_buf[t] = gae", f"{ahead}; adv_buf[t] = sum(ahead)"))
    verdict = audit_source(edited(*changes, source=PPO), "--num-envs", "8", expect="gae")
    assert verdict.found["advantages"] == f"the {n}-step return less V(s)"
    assert verdict.causes == ("other-algorithm",)


def test_what_an_allowed_fault_hides_is_listed(audit_source):
    change = "logp_buf[t] = dist.log_prob(action)", "logp_buf[t] = dist.log_prob(action) + 0.05"
    options = {"allow": "wrong-old-log-probability", "expect": "ppo"}
    verdict = audit_source(edited(change, source=PPO), "--num-envs", "8", **options)
    assert verdict.ok and "the ratio and its clip" in " ".join(verdict.not_exercised)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("optimiser.step()", "update > 5 and exit()", "no update"),
        ("range(first, 500)", "range(1)", "1,000 steps"),
        ("# before", "policy = torch.jit.script(policy); print = exit", "TorchScript"),
        ("# before", "import time; time.sleep(60)", "stopped after 3 s"),
    ],
)
def test_what_was_not_seen_is_inconclusive(old, new, reason, audit_source):
    source = edited((old, new)).replace("500", "12")
    verdict = audit_source(source, seconds=3 if "sleep" in new else 100)
    assert verdict.status == "inconclusive"
    assert reason in verdict.explanation


def test_a_crash_shows_the_scripts_own_traceback(audit_source):
    verdict = audit_source(edited(("# after", "1 / 0")))
    assert verdict.status == "invalid"
    assert "script.py" in verdict.traceback
    assert "tabpg/auditing" not in verdict.traceback


def test_an_environment_of_ones_own(audit_source):
    source = edited(('env = gym.make("CartPole-v1")', OWN_ENV))
    audit_source(source, env="Maze").assert_ok()

    def train(make_env):
        exec(edited(('gym.make("CartPole-v1")', "make_env()")), {"make_env": make_env})

    tabpg.audit(train).assert_ok()


def test_a_table_of_fixed_size(audit_source):
    changes = [("CartPole-v1", "FrozenLake-v1"), ("nn.Linear(4, 8)", "nn.Embedding(16, 8)")]
    changes.append(("nn.Linear(8, 2)", "nn.Linear(8, 4)"))
    assert audit_source(edited(*changes)).found["gamma"] == pytest.approx(0.9)


def test_everything_is_restored(audit_source):
    import gymnasium
    import torch
    from gymnasium.envs.classic_control import CartPoleEnv

    owners = [torch, torch.Tensor, torch.distributions.Categorical, gymnasium.Env, CartPoleEnv]
    owners += [torch.autograd, gymnasium, np.random]
    audit_source(edited(("# after", "exit()")))  # PyTorch's lazy imports add attributes.
    before, state = [dict(vars(owner)) for owner in owners], torch.get_rng_state()
    audit_source(SOURCE)
    assert all(
        vars(o)[k] is v for o, old in zip(owners, before, strict=True) for k, v in old.items()
    )
    assert not hasattr(torch.softmax, "__wrapped__")
    assert not torch.nn.modules.module._global_forward_hooks
    assert torch.equal(state, torch.get_rng_state())
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    assert (env.step(0)[1], env.spec.max_episode_steps) == (1, 500)


def test_the_command_leaves_checkpoints_alone_and_starts_afresh(tmp_path, monkeypatch, capfd):
    import torch

    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for update in (100, 500):
        torch.save({"update": update}, f"runs/{update}.pt")
    Path("config.txt").write_text("rate")
    Path("train.py").write_text(
        edited(("# before", CHECKPOINTS), ("# after", "print(1)" + ROTATION))
    )
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert run(["audit", "train.py", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["found"]["gamma"] == 0.9
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_the_commands_forms_and_statuses(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    source = edited(("optimiser.zero_grad()", "'--keep' in sys.argv or optimiser.zero_grad()"))
    Path("agent.py").write_text(f"import sys\n{source}")
    Path("wrapped.py").write_text(f"def train():\n{textwrap.indent(SOURCE, '    ')}")
    commands = {"-m agent -- --keep": 1, "wrapped.py:train": 0}
    commands |= {"missing.py": 2, "": 2, "-m missing": 2}
    subprocess.run([sys.executable, "-c", SEVERAL_AUDITS, *commands], check=True)
    printed = capfd.readouterr().out
    assert "agent: wrong (gradient-not-zeroed)" in printed
    assert printed.splitlines()[-1] == str(list(commands.values()))


def test_ctrl_c_leaves_no_children(tmp_path):
    script = tmp_path / "stuck.py"
    script.write_text(
        "import os, time\nif os.fork():\n    os.write(2, b'ready\\n')\ntime.sleep(99)"
    )
    command = [sys.executable, "-c", "from tabpg.cli.main import main; main()", "audit", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.stderr.readline() not in (b"ready\n", b""):
            pass
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
        # The pipe ends only when every process that holds it has.
        while wait([process.stderr], 10) and (rest := os.read(process.stderr.fileno(), 999)):
            pass
        assert rest == b""


SCALED_REWARDS = """
import gymnasium as gym, numpy as np, torch
from torch import nn
env, rows = gym.make("Pendulum-v1"), []
body = nn.Sequential(nn.Linear(3, 128), nn.ReLU())
mean, spread, value = (nn.Linear(128, 1) for _ in range(3))
optimiser = torch.optim.Adam(nn.ModuleList([body, mean, spread, value]).parameters(), 3e-4)
def policy(states):
    h = body(states)
    return torch.distributions.Normal(2 * mean(h).tanh(), nn.functional.softplus(spread(h)))
for _ in range(10000):
    state, done, t = env.reset()[0], False, 0
    while t < 200 and not done:
        for _ in range(3):
            action = [policy(torch.as_tensor(state).float()).sample().item()]
            following, reward, done, _, _ = env.step(action)
            rows.append((state, action, [reward / 10], following, [1.0 - done]))
            state, t = following, t + 1
        if len(rows) == 960:
            s, a, r, s2, alive = (torch.tensor(np.array(c)).float() for c in zip(*rows))
            rows = []
            with torch.no_grad():
                target = r + 0.9 * value(body(s2)) * alive
                shuffled = (target - value(body(s)))[torch.randperm(960)]
            optimiser.zero_grad()
            loss = nn.functional.smooth_l1_loss(value(body(s)), target)
            (loss - (policy(s).log_prob(a) * shuffled).mean()).backward()
            optimiser.step()
"""


def test_a_sound_critic_of_scaled_rewards_is_not_blamed_where_time_limits_are_rare(audit_source):
    assert set(audit_source(SCALED_REWARDS).causes) == {"step-after-end", "misaligned-advantages"}
