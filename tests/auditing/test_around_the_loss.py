"""Faults in sampling and in the use of gradients, each beside sound code that looks like it."""

import pytest

from tests.auditing.test_audit import WEIGHTS, edited

pytestmark = pytest.mark.peers
DRAW = "torch.distributions.Categorical(logits=policy(states[-1])).sample()"
LOGP = "logp = torch.distributions.Categorical(logits=logits).log_prob(torch.stack(actions))"
UPDATE = """optimiser.zero_grad()
    (-(logp * torch.cat(weights)).sum() / 6).backward()
"""
IN_PARTS = """optimiser.zero_grad()
    saved = []
    for part in torch.arange(len(states)).chunk(3):
        {before}
        scored = torch.distributions.Categorical(logits=policy(torch.stack(states)[part]))
        logp = scored.log_prob(torch.stack(actions)[part])
        (-(logp * torch.cat(weights)[part]).sum() / 6).backward()
        saved.append([p.grad.clone() for p in policy.parameters()])
    {after}
"""
SUM_SAVED = "for p, *parts in zip(policy.parameters(), *saved): p.grad = sum(parts)"
TO_LOG = """for _ in range(2):
        scored = torch.distributions.Categorical(logits=policy(torch.stack(states)))
        optimiser.zero_grad()
        (-(scored.log_prob(torch.stack(actions)) * torch.cat(weights)).sum() / 6).backward()
"""
GAUSSIAN = [
    ('gym.make("CartPole-v1")', 'gym.make("Pendulum-v1")'),
    ("# before", "env.unwrapped.action_space = gym.spaces.Box(-2, 2, (2,))"),
    ("nn.Linear(4, 8)", "nn.Linear(3, 8)"),
    ("actions[-1].item()", "actions[-1].numpy()"),
    (LOGP, "logp = torch.distributions.Normal(logits, 1).log_prob(torch.stack(actions)).sum(-1)"),
]


def test_exploration_that_bypasses_the_policy(audit_source):
    explores = f"torch.randint(2, ()) if torch.rand(()) < 0.05 else {DRAW}"
    verdict = audit_source(edited((DRAW, explores)))
    assert verdict.causes == ("action-not-sampled",)


@pytest.mark.parametrize(("draws", "causes"), [(2, ()), (1, ("action-not-sampled",))])
def test_noise_that_the_dimensions_share(draws, causes, audit_source):
    verdict = audit_source(edited(*GAUSSIAN, (DRAW, f"policy(states[-1]) + torch.randn({draws})")))
    assert (verdict.ok, verdict.causes) == (not causes, causes)


@pytest.mark.parametrize(
    ("update", "causes"),
    [
        (IN_PARTS.format(before="", after=""), ()),
        (IN_PARTS.format(before="optimiser.zero_grad()", after=""), ("gradient-discarded",)),
        (IN_PARTS.format(before="optimiser.zero_grad()", after=SUM_SAVED), ()),
        (TO_LOG, ()),
        (UPDATE + "    for p in policy.parameters(): p.grad.neg_()\n", ("gradient-altered",)),
    ],
    ids=["accumulated", "cleared", "summed by hand", "repeated", "reversed"],
)
def test_a_gradient_that_is_cleared_before_the_step(update, causes, audit_source):
    verdict = audit_source(edited((UPDATE, update)))
    assert (verdict.ok, verdict.causes) == (not causes, causes)


def test_a_discount_that_runs_on_across_episodes(audit_source):
    faded = "weights.append(torch.tensor(to_go) * 0.99 ** (first + torch.arange(len(to_go))))"
    verdict = audit_source(edited((WEIGHTS, f"{faded}; first += len(to_go)")))
    assert verdict.causes == ("wrong-scale",)


def test_a_softmax_across_the_steps(audit_source):
    wrong = "logp = logits.log_softmax(0)[torch.arange(len(logits)), torch.stack(actions)]"
    assert audit_source(edited((LOGP, wrong))).causes == ("log-softmax-missing",)


@pytest.mark.parametrize("wasteful", [False, True])
def test_what_never_learns_or_is_never_learned_from_is_noted(wasteful, audit_source):
    changes = [
        ("policy(torch.stack(states))", "policy[2](policy[:2](torch.stack(states)).detach())"),
        ("    for _ in range(6):\n", "    for _ in range(6):\n        states, actions = [], []\n"),
        ("torch.cat(weights)", "weights[-1]"),
    ]
    notes = " ".join(audit_source(edited(*changes * wasteful)).notes)
    assert ("(8, 4), (8,) are in an optimiser and never get a gradient" in notes) == wasteful
    assert ("never enter the policy's loss" in notes) == wasteful
