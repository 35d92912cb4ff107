"""The entropy bonus however it is written, and terms that only look like one."""

import pytest

from tests.auditing.test_around_the_loss import DRAW, GAUSSIAN, LOGP
from tests.auditing.test_audit import WEIGHTS, edited

pytestmark = pytest.mark.peers
LOSS = "(-(logp * torch.cat(weights)).sum() / 6)"
ENTROPY = "torch.distributions.Categorical(logits={}).entropy()"
LEARNED_DEVIATION = [
    *GAUSSIAN[:-1],
    ("first = 0", "first, log_std = 0, nn.Parameter(torch.zeros(2))"),
    (
        "    states, actions",
        "    optimiser.param_groups[0]['params'][4:] = [log_std]\n    states, actions",
    ),
    (DRAW, "torch.distributions.Normal(policy(states[-1]), log_std.exp()).sample()"),
    (
        LOGP,
        "normal = torch.distributions.Normal(logits, log_std.exp())\n"
        "    logp = normal.log_prob(torch.stack(actions)).sum(-1)",
    ),
]


def with_bonus(entropy, *changes, factor="1"):
    loss = f"(-({factor} * (logp * torch.cat(weights) + 0.05 * ({entropy}))).sum() / 6)"
    return edited(*changes, (LOSS, loss))


@pytest.mark.parametrize(
    "entropy",
    [
        "logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)",
        ENTROPY.format("policy(torch.stack(states))"),
        "-((p := policy(torch.stack(states)).softmax(-1)) * p.log()).sum(-1)",
    ],
    ids=["from raw logits", "from a second pass", "by hand from a second pass"],
)
def test_a_sound_bonus_is_measured(entropy, audit_source):
    verdict = audit_source(with_bonus(entropy))
    assert verdict.ok and verdict.found["entropy"] == 0.05


@pytest.mark.parametrize("entropy", ["d.entropy()", "-(each * each.log()).sum(-1)"])
def test_softmaxes_of_single_steps_are_counted_once(entropy, audit_source):
    stacked = (
        "each = torch.stack([policy(state).softmax(-1) for state in states])\n"
        "    d = torch.distributions.Categorical(each); logp = d.log_prob(torch.stack(actions))"
    )
    verdict = audit_source(with_bonus(entropy, (LOGP, stacked)))
    assert verdict.ok and verdict.found["entropy"] == 0.05


@pytest.mark.parametrize("factor", ["1.5 ** (update // 3)", "5.4 / len(logp)", "torch.cat(fades)"])
def test_a_bonus_is_relative_to_the_policy_terms_own_scale(factor, audit_source):
    changes = [
        ("    for _ in range(6):", "    fades = []\n    for _ in range(6):"),
        (WEIGHTS, f"{WEIGHTS}; fades.append(0.9 ** torch.arange(len(to_go)))"),
    ]
    verdict = audit_source(with_bonus(ENTROPY.format("logits"), *changes, factor=factor))
    assert verdict.ok and verdict.found["entropy"] == 0.05


@pytest.mark.parametrize(
    "entropy",
    [
        "-(logits.softmax(-1) * logits).sum(-1)",
        "-(logits.softmax(0) * logits.log_softmax(0)).sum(-1)",
        ENTROPY.format("logits.softmax(-1)"),
        ENTROPY.format("logits") + "[-1] / len(logits)",
    ],
    ids=["logits for log π", "across the steps", "softmax twice", "last step alone"],
)
def test_a_malformed_bonus_does_not_pass(entropy, audit_source):
    verdict = audit_source(with_bonus(entropy))
    assert verdict.status == "inconclusive" and "entropy" not in verdict.found
    assert "no entropy bonus" in verdict.explanation


@pytest.mark.parametrize(
    ("entropy", "coefficient"),
    [
        ("log_std.sum()", 0.05),
        ("log_std.exp().sum()", None),
        ("normal.entropy().sum(-1) * torch.rand(len(logp))", None),
    ],
)
def test_a_gaussians_bonus_is_even_and_on_log_sigma(entropy, coefficient, audit_source):
    verdict = audit_source(with_bonus(entropy, *LEARNED_DEVIATION))
    assert (verdict.ok, verdict.found.get("entropy")) == (bool(coefficient), coefficient)


def with_distribution(made, *changes):
    """`made` is the distribution of the layer's outputs `z`."""
    return [
        *changes,
        ("# before", f"def made(z): return torch.distributions.{made}\n# before"),
        (DRAW, "made(policy(states[-1])).sample()"),
        (LOGP, "d = made(logits); logp = d.log_prob(torch.stack(actions)).sum(-1)"),
    ]


ONE_DIMENSION = [GAUSSIAN[0], *GAUSSIAN[2:-1]]
BERNOULLI = with_distribution(
    "Bernoulli(logits=z)",
    ("nn.Linear(8, 2)", "nn.Linear(8, 1)"),
    ("actions[-1].item()", "int(actions[-1])"),
)
BETA = with_distribution("Beta(*(1 + z.exp()).chunk(2, -1))", *ONE_DIMENSION)
NORMAL = with_distribution("Normal(z[..., :1], z[..., 1:].exp())", *ONE_DIMENSION)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("changes", "entropy"),
    [
        (BERNOULLI, "nn.functional.softplus(logits) - logits * logits.sigmoid()"),
        (BETA, "torch.distributions.Dirichlet(1 + logits.exp()).entropy()[:, None]"),
        (NORMAL, "made(policy(torch.stack(states))).entropy()"),
    ],
    ids=["Bernoulli", "Beta", "Gaussian from a second pass"],
)
def test_a_bonus_that_goes_round_the_distribution(changes, entropy, sign, audit_source):
    verdict = audit_source(with_bonus(f"{sign} * ({entropy})[:, 0]", *changes))
    assert verdict.found["entropy"] == sign * 0.05
    assert verdict.causes == (() if sign > 0 else ("flipped-entropy-sign",))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        ("logits[:, 0] ** 2", "Gaussian's mean"),
        ("policy(torch.stack(states))[:, 1]", "forward pass"),
    ],
)
def test_another_term_in_a_gaussian_does_not_pass(term, reason, audit_source):
    verdict = audit_source(with_bonus(term, *NORMAL))
    assert verdict.status == "inconclusive" and reason in verdict.explanation


def test_a_second_draw_for_the_entropy_is_not_the_action(audit_source):
    draws = "((d := made(policy(states[-1]))).sample(), d.rsample())[0]"
    changes = [*NORMAL, ("made(policy(states[-1])).sample()", draws)]
    assert audit_source(with_bonus("-d.log_prob(d.rsample())[:, 0]", *changes)).ok


def test_a_bonus_on_the_padding(audit_source):
    padded = "policy(torch.stack(states + 9 * [torch.zeros(4)]))"
    changes = [
        ("policy(torch.stack(states))", padded),
        ("torch.stack(actions)", "torch.stack(actions + 9 * actions[:1])"),
        ("    optimiser.zero_grad()", "    weights.append(torch.zeros(9)); optimiser.zero_grad()"),
    ]
    entropy = ENTROPY.format("logits")
    assert audit_source(with_bonus(entropy, *changes)).causes == ("padding-in-loss",)
    assert audit_source(with_bonus(f"{entropy} * (torch.cat(weights) != 0)", *changes)).ok
