"""The manual's recipes on the real libraries, as written and under another's conventions."""

import re
from functools import cache
from pathlib import Path

import pytest

import tabpg
from tabpg.checks.api import check_collector

pytestmark = pytest.mark.peers
PAGE = (Path(__file__).parents[2] / "docs" / "checking.md").read_text()
RECIPES = re.findall(r"<!-- peers -->\n```python\n(.*?)```", PAGE, re.DOTALL)
IMPORTS = {"sb3_collector": "import torch", "rlax_loss": "import jax, rlax"}


@cache
def run_recipe(name, old="", new=""):
    """Run a recipe with one piece of its text replaced."""
    (recipe,) = (text for text in RECIPES if f"def {name}(" in text)
    assert old in recipe
    namespace = {"tabpg": tabpg}
    exec(f"{IMPORTS.get(name, '')}\n{recipe.replace(old, new)}", namespace)
    return namespace


@pytest.mark.parametrize(
    "name", ["sb3_buffer", "sb3_collector", "torchrl_gae", "rlax_gae", "rlax_loss"]
)
def test_each_real_function_passes_in_ten_lines(name):
    assert callable(run_recipe(name)[name])
    assert all(len(text.strip().splitlines()) <= 10 for text in RECIPES)


def test_the_loss_of_rlax_is_scaled_by_the_width():
    loss, widths = run_recipe("rlax_loss")["rlax_loss"], set()
    verdict = tabpg.check_loss(lambda z, b: (widths.add(z.shape[1]), loss(z, b))[1])
    assert verdict.status == "scaled" and [verdict.scale] == [1 / width for width in widths]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        # Plain rewards, as TorchRL takes them.
        ("sb3_buffer", "b.bootstrapped_rewards", "b.rewards", "time-limit-as-termination"),
        ("rlax_gae", "b.bootstrapped_rewards", "b.rewards", "time-limit-as-termination"),
        # End flags, as the other two take them.
        ("sb3_buffer", "b.episode_starts", "b.done", "trace-cut-early"),
        # One flag for both kinds of end, as the other two have.
        ("torchrl_gae", "b.done, b.terminated", "b.done", "time-limit-as-termination"),
        ("torchrl_gae", "b.done, b.terminated", "b.terminated", "trace-through-truncation"),
        # Start flags, as Stable-Baselines3 takes them.
        ("torchrl_gae", "b.done, b.terminated", "b.episode_starts", "start-flags-as-end-flags"),
        ("rlax_gae", "~b.done", "~b.episode_starts", "start-flags-as-end-flags"),
    ],
)
def test_another_librarys_convention_gets_the_right_cause(name, old, new, cause):
    with pytest.raises(AssertionError, match=rf"wrong \({cause}\)"):
        run_recipe(name, old, new)


def test_a_collector_that_loses_the_time_limit_is_caught():
    import gymnasium

    class OneFlag(gymnasium.Wrapper):
        def step(self, action):
            state, reward, terminated, truncated, info = self.env.step(action)
            return state, reward, terminated or truncated, False, info

    collect = run_recipe("sb3_collector")["sb3_collector"]
    verdict = check_collector(lambda make, *rest: collect(lambda: OneFlag(make()), *rest))
    assert verdict.causes == ("time-limit-as-termination",)


def test_rlax_on_one_episode_at_a_time_divides_by_its_length():
    import rlax

    def loss(logits, b):
        return rlax.policy_gradient_loss(logits, b.actions, b.advantages, b.gamma**b.t)

    assert tabpg.check_loss(loss, layout="episode").causes == ("divided-by-episode-length",)


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_an_advantage_that_carries_a_gradient_must_be_detached(backend):
    if backend == "jax":
        import jax
        import rlax

        def loss(logits, b, stop):
            each = jax.vmap(lambda *row: rlax.policy_gradient_loss(*row, stop))
            return each(logits, b.actions, b.advantages, 1.0 * b.mask).mean()
    else:

        def loss(logits, b, stop):
            logp = logits.log_softmax(-1).gather(-1, b.actions[..., None])[..., 0]
            return -(logp * (b.advantages.detach() if stop else b.advantages) * b.mask).mean()

    options = {"backend": backend, "attached": True}
    assert tabpg.check_loss(lambda z, b: loss(z, b, True), **options).ok
    verdict = tabpg.check_loss(lambda z, b: loss(z, b, False), **options)
    assert verdict.causes == ("advantage-not-detached",)


def test_the_advantages_of_tianshou():
    from tests.auditing.libraries import import_tianshou

    import_tianshou()
    from tianshou.algorithm.algorithm_base import Algorithm
    from tianshou.data import Batch, ReplayBuffer

    def advantages(b):
        buffer = ReplayBuffer(len(b.rewards))
        for rew, terminated, truncated in zip(b.rewards, b.terminated, b.truncated, strict=True):
            ends = {"terminated": terminated, "truncated": truncated}
            buffer.add(Batch(obs=0, act=0, rew=rew, obs_next=0, info={}, **ends))
        batch, indices = buffer.sample(0)
        critic = b.next_values, b.values
        pair = Algorithm.compute_episodic_return(batch, buffer, indices, *critic, b.gamma, b.lam)
        return pair[::-1]

    assert tabpg.check_advantages(advantages, layout="flat").status == "correct"


def test_the_vtrace_of_torchrl():
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    def vtrace(b):
        names = "logp", "old_logp", "values", "next_values", "rewards", "done", "terminated"
        pair = vtrace_advantage_estimate(b.gamma, *(b[name][..., None] for name in names))
        return pair[0][..., 0], pair[1][..., 0]

    assert tabpg.check_advantages(vtrace, "vtrace", "packed", backend="torch").status == "correct"


def test_the_ppo_loss_of_torchrl():
    import torch
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor
    from torchrl.objectives import ClipPPOLoss

    actor = ProbabilisticActor(
        TensorDictModule(torch.nn.Identity(), "observation", "logits"),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(lambda x: x[..., :1].detach(), "observation", "state_value")
    ppo = ClipPPOLoss(actor, critic)

    def loss(logits, b):
        given = {"observation": logits, "action": b.actions, "action_log_prob": b.old_logp}
        given |= {"advantage": b.advantages[:, None], "value_target": b.values[:, None]}
        terms = ppo(TensorDict(given, len(logits)))
        return terms["loss_objective"] + terms["loss_entropy"] + terms["loss_critic"]

    verdict = tabpg.check_loss(loss, "ppo", "flat", backend="torch", clip=0.2, entropy=0.01)
    assert verdict.status == "correct", str(verdict)


def test_the_n_step_return_of_rlax():
    import jax
    import rlax

    def returns(b):
        each_row = jax.vmap(lambda *row: rlax.n_step_bootstrapped_returns(*row, n=3))
        return each_row(b.bootstrapped_rewards, b.gamma * ~b.done, b.next_values)

    verdict = tabpg.check_advantages(returns, "n-step", "packed", backend="jax")
    assert verdict.status == "correct" and "3-step" in verdict.target
