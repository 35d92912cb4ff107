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
NEGATE_SOME = "    for p in policy.parameters(): p.grad *= -1 if update % 2 else 1\n"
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
CORRELATED = "torch.distributions.MultivariateNormal({}, torch.eye(2) + 0.5)"
SHARED = """import copy
shared = copy.deepcopy(policy)
optimiser = torch.optim.Adam(shared.parameters())"""
COPY = "for own, other in zip(policy.parameters(), shared.parameters()): other.grad = own.grad"
OUT_OF_REACH = [
    ([("# before", SHARED), ("optimiser.step()", f"{COPY}\n    optimiser.step()")], "A3C"),
    (
        [
            *GAUSSIAN[:-1],
            (DRAW, CORRELATED.format("policy(states[-1])") + ".sample()"),
            (LOGP, f"logp = {CORRELATED.format('logits')}.log_prob(torch.stack(actions))"),
        ],
        "correlated",
    ),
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
        (UPDATE + NEGATE_SOME, ("gradient-altered",)),
    ],
    ids=["accumulated", "cleared", "summed by hand", "repeated", "reversed", "often reversed"],
)
def test_a_gradient_that_is_cleared_before_the_step(update, causes, audit_source):
    verdict = audit_source(edited((UPDATE, update)))
    assert (verdict.ok, verdict.causes) == (not causes, causes)


def test_a_pass_that_only_logs_its_gradient_does_not_count(audit_source):
    entropy = "torch.distributions.Categorical(logits=logits).entropy().sum()"
    update = f"{entropy}.backward(retain_graph=True)\n    {UPDATE}"
    verdict = audit_source(edited((UPDATE, update)))
    assert verdict.ok and verdict.found["entropy"] == 0


@pytest.mark.parametrize(("sign", "causes"), [("+", ()), ("-", ("optimiser-ascends",))])
def test_an_optimiser_that_maximises(sign, causes, audit_source):
    changes = ("parameters())", "parameters(), maximize=True)"), ("(-(logp", f"({sign}(logp")
    verdict = audit_source(edited(*changes))
    assert (verdict.ok, verdict.causes) == (not causes, causes)


@pytest.mark.parametrize(
    ("body", "head", "sign"),
    [("maximize=True", "", "-"), ("", "maximize=True", "+"), (*["maximize=True, lr=-1"] * 2, "+")],
)
def test_parameters_of_one_loss_must_all_move_its_way(body, head, sign, audit_source):
    groups = [f"dict(params=policy[{i}].parameters(), {how})" for i, how in [(0, body), (2, head)]]
    changes = ("(policy.parameters())", f"([{', '.join(groups)}])"), ("(-(logp", f"({sign}(logp")
    assert audit_source(edited(*changes)).causes == ("optimiser-ascends",)


def test_a_generator_that_is_seeded_before_each_draw(audit_source):
    verdict = audit_source(edited((DRAW, f"torch.manual_seed(0) and {DRAW}")))
    assert verdict.causes == ("action-not-sampled",)


def test_a_reset_between_long_rollouts_whose_observation_is_dropped(audit_source):
    changes = [
        ("# before", "state = env.reset()[0]"),
        ("range(6)", "range(30)"),
        ("state, rewards, done = env.reset()[0], [], False", "rewards, done = [], False"),
        ("        to_go =", "        state = env.reset()[0]\n        to_go ="),
    ]
    assert audit_source(edited(*changes)).ok
    assert audit_source(edited(*changes, ("# after", "env.reset()"))).causes == (
        "stale-observation",
    )


@pytest.mark.parametrize("episodes", [1, 6, 40])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_huber_loss_for_the_critic(episodes, reduction, audit_source):
    critic_loss = f"nn.functional.smooth_l1_loss(V, G, reduction='{reduction}')"
    changes = [
        ("first = 0", "first, critic = 0, nn.Linear(4, 1)"),
        ("# before", "optimiser.add_param_group({'params': critic.parameters()})"),
        ("range(6)", f"range({episodes})"),
        (
            "    logits =",
            "    V, G = critic(torch.stack(states))[:, 0], torch.cat(weights)\n    logits =",
        ),
        ("(-(logp * torch.cat(weights)).sum() / 6)", f"({critic_loss} - logp @ (G - V.detach()))"),
    ]
    verdict = audit_source(edited(*changes))
    assert verdict.ok and not verdict.causes


def test_a_cross_entropy_that_is_reduced_too_soon(audit_source):
    reduced = "logp = -nn.functional.cross_entropy(logits, torch.stack(actions))"
    assert audit_source(edited((LOGP, reduced))).causes == ("outer-product-broadcast",)


@pytest.mark.parametrize("twice", [False, True])
def test_logits_that_are_edited_in_place_or_are_probabilities(twice, audit_source):
    edit = ".softmax(-1)" if twice else ".div_(0.7)"
    one_by_one = f"logits = torch.stack([policy(state){edit} for state in states])"
    changes = [
        ("policy(states[-1])", f"policy(states[-1]){edit}"),
        ("logits = policy(torch.stack(states))", f"logits = policy(torch.stack(states)){edit}"),
    ]
    verdict = audit_source(edited(*changes))
    assert verdict.ok and ("earlier softmax" in " ".join(verdict.notes)) == twice
    changes[1] = changes[1][0], one_by_one
    assert audit_source(edited(*changes)).ok


def test_logits_that_no_layer_gives_are_not_blamed(audit_source):
    changes = [
        ("first = 0", "first, critic, keys = 0, nn.Linear(4, 1), torch.randn(8, 2)"),
        ("# before", "optimiser.add_param_group({'params': critic.parameters()})"),
        ("policy(states[-1])", "policy[:2](states[-1]) @ keys + 0 * critic(states[-1])"),
        ("policy(torch.stack(states))", "policy[:2](torch.stack(states)) @ keys"),
        ("(-(logp", "(critic(torch.stack(states)).square().sum() - (logp"),
    ]
    assert audit_source(edited(*changes)).status == "inconclusive"


def test_a_forced_action_needs_no_draw(audit_source):
    changes = [
        (
            "# before",
            "def legal(s): return torch.where(s[..., :1] > 0, torch.tensor([0, -1e9]), 0)",
        ),
        (DRAW, f"torch.tensor(0) if states[-1][0] > 0 else {DRAW}"),
        ("logits = policy(torch.stack(states))", "s = torch.stack(states)\n    logits = policy(s)"),
        (LOGP, LOGP.replace("=logits", "=logits + legal(s)")),
    ]
    assert audit_source(edited(*changes)).ok
    assert audit_source(edited(*changes[:-1])).causes == ("action-not-sampled",)


def test_half_precision_is_out_of_reach(audit_source):
    changes = [
        ("# before", "policy.bfloat16()"),
        ("torch.as_tensor(state)", "torch.as_tensor(state).bfloat16()"),
    ]
    verdict = audit_source(edited(*changes))
    assert verdict.status == "inconclusive" and "half precision" in verdict.explanation


def test_autocast_is_switched_off(audit_source):
    narrowed = 'with torch.autocast("cpu"):\n        logits = policy(torch.stack(states)).float()'
    assert audit_source(edited(("logits = policy(torch.stack(states))", narrowed))).ok


@pytest.mark.parametrize(("changes", "reason"), OUT_OF_REACH)
def test_sound_code_that_is_out_of_reach_is_not_blamed(changes, reason, audit_source):
    verdict = audit_source(edited(*changes))
    assert verdict.status == "inconclusive" and reason in str(verdict)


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


def test_a_deviation_that_no_layer_gives_is_not_called_detached(audit_source):
    verdict = audit_source(
        "from stable_baselines3 import A2C\n"
        'A2C("MlpPolicy", "Pendulum-v1", n_steps=32, use_sde=True, sde_sample_freq=1).learn(10**5)'
    )
    assert verdict.ok and "the gradient for the standard deviation" in verdict.not_exercised
