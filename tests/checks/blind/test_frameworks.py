"""PyTorch and JAX code, right and wrong."""

import pytest

from tests.checks.blind.cases import Cases

pytestmark = pytest.mark.peers
advantages, loss, gradient = Cases("advantages"), Cases("loss"), Cases("gradient")


def torch_gae(b, dead, dtype):
    import torch

    delta = (b.rewards + b.gamma * b.next_values * ~dead - b.values).to(dtype)
    running, steps = torch.zeros_like(delta[0]), []
    for t in reversed(range(len(delta))):
        running = delta[t] + b.gamma * b.lam * (~b.done[t]).to(dtype) * running
        steps.append(running)
    return torch.stack(steps[::-1])


@advantages.correct(backend="torch", time_major=True)
@advantages.correct(backend="torch", time_major=True, expect="gae", layout="packed")
def torch_gae_in_float32(b):
    import torch

    return torch_gae(b, b.terminated, torch.float32)


@advantages.correct(backend="torch", time_major=True, expect="gae")
def torch_gae_in_bfloat16(b):
    import torch

    return torch_gae(b, b.terminated, torch.bfloat16)


@advantages.wrong("time-limit-as-termination", backend="torch", time_major=True, expect="gae")
def torch_gae_with_one_done_flag(b):
    import torch

    return torch_gae(b, b.done, torch.float32)


@advantages.correct(backend="torch", expect="grpo", group=4)
def torch_grpo(b):
    scores = b.rewards.sum(-1).float().view(-1, 4)
    scores = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
    return scores.view(-1, 1) * b.mask


@advantages.correct(backend="jax", time_major=True, expect="gae", layout="packed")
def jax_gae_by_scan(b):
    import jax

    delta = b.rewards + b.gamma * b.next_values * (1 - b.terminated) - b.values
    decay = b.gamma * b.lam * (1 - b.done)

    def compose(later, earlier):
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    return jax.jit(lambda x: jax.lax.associative_scan(compose, x, reverse=True))((decay, delta))[1]


def categorical(logits):
    import torch

    return torch.distributions.Categorical(logits=logits)


@loss.correct()
@loss.correct(attached=True)
def torch_reinforce(logits, b):
    weights = (b.gamma**b.t * b.advantages * b.mask).detach()
    return -(categorical(logits).log_prob(b.actions) * weights).sum(1).mean()


@loss.variant(layout="flat")
def torch_cross_entropy(logits, b):
    from torch.nn.functional import cross_entropy

    each = cross_entropy(logits.float(), b.actions, reduction="none")
    return (each * b.advantages.float()).sum() / len(b.lengths)


@loss.ok(expect="ppo", entropy=0.01, kl=0.05, layout="flat", attached=True)
def torch_ppo_with_entropy_and_kl(logits, b):
    import torch

    policy, weights = categorical(logits), b.advantages.detach()
    logp = policy.log_prob(b.actions)
    ratio = (logp - b.old_logp).exp()
    clipped = torch.max(-weights * ratio, -weights * ratio.clamp(0.8, 1.2))
    return (clipped - 0.01 * policy.entropy() + 0.05 * (logp - b.ref_logp).detach() * logp).mean()


@loss.correct(group=4)
def torch_ratio_to_its_detached_self(logits, b):
    logp = categorical(logits).log_prob(b.actions)
    return -((logp - logp.detach()).exp() * b.advantages * b.mask).sum(1).mean()


@loss.wrong("advantage-not-detached", attached=True)
def torch_advantage_left_attached(logits, b):
    return -(categorical(logits).log_prob(b.actions) * b.advantages * b.mask).sum(1).mean()


@loss.wrong("advantage-not-detached", attached=True, expect="ppo", layout="flat")
def torch_ppo_left_attached(logits, b):
    ratio = (categorical(logits).log_prob(b.actions) - b.old_logp).exp()
    return -(ratio * b.advantages).minimum(ratio.clamp(0.8, 1.2) * b.advantages).mean()


@loss.wrong("advantage-not-detached", "flipped-sign", attached=True)
def torch_attached_and_ascending(logits, b):
    return -torch_advantage_left_attached(logits, b)


@loss.wrong("outer-product-broadcast", layout="flat")
def torch_gather_keeps_its_axis(logits, b):
    return -(logits.log_softmax(-1).gather(1, b.actions[:, None]) * b.advantages).mean()


def jax_logp(logits, b):
    import jax

    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(b.actions, logits.shape[-1])).sum(-1)


@loss.correct()
@loss.correct(attached=True, backend="jax")
def jax_reinforce(logits, b):
    import jax

    weights = jax.lax.stop_gradient(b.gamma**b.t * b.advantages * b.mask)
    return -(jax_logp(logits, b) * weights).sum(1).mean()


@loss.wrong("max-for-min-in-clip", expect="ppo", backend="jax")
def jax_minimum_of_the_losses(logits, b):
    import jax.numpy as jnp

    ratio = jnp.exp(jax_logp(logits, b) - b.old_logp)
    each = jnp.minimum(-b.advantages * ratio, -b.advantages * ratio.clip(0.8, 1.2))
    return (each * b.mask).sum() / b.mask.sum()


@gradient.correct(backend="torch")
def torch_autograd(theta, b):
    import torch

    theta = theta.detach().requires_grad_()
    tails = (b.gamma**b.t * b.rewards).flip(1).cumsum(1).flip(1)
    objective = (categorical(theta[b.states]).log_prob(b.actions) * tails).sum(1).mean()
    return torch.autograd.grad(objective, theta)[0]


@pytest.mark.parametrize("example", [*advantages, *loss, *gradient])
def test_the_verdict(example):
    example.verify()
