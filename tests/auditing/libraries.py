"""Training programs that use other libraries as their own documentation does."""

from importlib import import_module
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from torch import nn

FOREVER = 10**6


class Board(gym.Env):
    """An environment of the user's own. Only its spaces matter to an audit."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or gym.spaces.Box(-5, 5, (5,))
        self.action_space = actions or gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        raise AssertionError("The real dynamics must not run.")

    def action_masks(self):
        return np.ones(5, bool)


def sb3(name, env="CartPole-v1", policy="MlpPolicy", envs=2, wrap=None, vector=None, **settings):
    def train():
        import sb3_contrib
        import stable_baselines3
        from stable_baselines3.common import vec_env
        from stable_baselines3.common.env_util import make_vec_env

        made = make_vec_env(env, envs, vec_env_cls=vector and getattr(vec_env, vector))
        made = wrap(vec_env, made) if wrap else made
        algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
        algorithm(policy, made, **settings).learn(FOREVER)

    return train


def import_tianshou():
    """Its few kernels stay plain Python, as compiling them takes far longer than the tests."""
    with patch("numba.core.config.DISABLE_JIT", True):
        import_module("tianshou.algorithm")


def tianshou(env="CartPole-v1", **settings):
    def train():
        import_tianshou()
        from tianshou.algorithm import PPO
        from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
        from tianshou.algorithm.optim import AdamOptimizerFactory
        from tianshou.data import Collector, VectorReplayBuffer
        from tianshou.env import DummyVectorEnv
        from tianshou.trainer import OnPolicyTrainerParams
        from tianshou.utils.net.common import Net
        from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

        envs = DummyVectorEnv([lambda: gym.make(env)] * 4)
        trunk = Net(state_shape=4, hidden_sizes=[32])
        actor = DiscreteActor(preprocess_net=trunk, action_shape=2, softmax_output=False)
        policy = DiscreteActorPolicy(actor=actor, action_space=envs.action_space[0])
        critic = DiscreteCritic(preprocess_net=trunk)
        algorithm = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(), **settings)
        algorithm.run_training(
            OnPolicyTrainerParams(
                training_collector=Collector(algorithm, envs, VectorReplayBuffer(256, 4)),
                epoch_num_steps=FOREVER,
                collection_step_num_env_steps=256,
                update_step_num_repetitions=3,
                batch_size=64,
                show_progress=False,
            )
        )

    return train


def torchrl(gamma, lam, clip, entropy):
    def train():
        from tensordict.nn import NormalParamExtractor, TensorDictModule
        from torchrl.collectors import Collector
        from torchrl.envs import GymEnv
        from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
        from torchrl.objectives import ClipPPOLoss
        from torchrl.objectives.value import GAE

        def network(outputs):
            return nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, outputs))

        head = nn.Sequential(network(2), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(head, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": -2.0, "high": 2.0},
            return_log_prob=True,
        )
        critic = ValueOperator(network(1), in_keys=["observation"])
        advantage = GAE(gamma=gamma, lmbda=lam, value_network=critic, average_gae=True)
        losses = ClipPPOLoss(actor, critic, clip_epsilon=clip, entropy_coeff=entropy)
        optimiser = torch.optim.Adam(losses.parameters(), 3e-4)
        for batch in Collector(GymEnv("Pendulum-v1"), actor, frames_per_batch=128):
            for _ in range(3):
                with torch.no_grad():
                    advantage(batch)
                for rows in torch.randperm(128).split(64):
                    terms = losses(batch[rows])
                    (
                        terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                    ).backward()
                    optimiser.step()
                    optimiser.zero_grad()

    return train
