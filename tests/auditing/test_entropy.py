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
    ],
    ids=["from raw logits", "from a second pass"],
)
def test_a_sound_bonus_is_measured(entropy, audit_source):
    verdict = audit_source(with_bonus(entropy))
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
