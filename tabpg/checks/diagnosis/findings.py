"""A measured difference, and the names that one can have."""

from dataclasses import dataclass

UNEXPLAINED = "unexplained"
DROPPED_DISCOUNT = "gamma-t-dropped"
CLIPPED = "extremes-clipped"
_ADAPTER = "The fault may equally be the adapter's"

# What to do about each fault. The finding's own text says what was measured.
FAULTS = {
    "time-limit-as-termination": "A time limit is treated as termination. Bootstrap unless the "
    f"step terminated. {_ADAPTER}, if it passes `done` for `terminated`.",
    "trace-through-truncation": "The trace runs on through a truncation. Stop it at `done`.",
    "trace-through-end": "The trace runs on through an episode's end. Multiply it by 1 − done.",
    "trace-cut-early": "End flags are read one step ahead, as when they are passed where start "
    "flags belong.",
    "bootstrap-from-reset-state": "A truncated step bootstraps from the state after the reset. Use "
    "the value of the true next state.",
    "bootstrap-from-state-before-action": "Bootstrap from the next state, not the current one.",
    "bootstrap-where-both-flags": "Where both flags are set, termination wins: don't bootstrap.",
    "bootstrap-counted-twice": "Either add γV(s′) to a truncated step's reward, or bootstrap "
    "there, and not both.",
    "no-terminal-mask": "A terminated step bootstraps. Multiply V(s′) by 1 − terminated.",
    "no-terminal-mask-at-row-end": "The last step of a rollout bootstraps even if it terminated.",
    "value-before-terminal-zeroed": "The terminal mask is applied to the state before the last "
    "action. It belongs to the state after it.",
    "start-flags-as-end-flags": "Start flags are taken for end flags, as when dones[t] is read in "
    "place of dones[t + 1].",
    "stale-last-value": "The last value of a row is stale or missing. Evaluate the critic after "
    "the last step.",
    "rewards-a-step-late": "Rewards are a step late, or early: rewards[t] is what actions[t] "
    "earned.",
    "discounted-not-summed": "Rewards are never summed over the rest of the episode.",
    "sum-cut-short": "It is right on short episodes alone. Carry the sum to the episode's end.",
    "zero-taken-for-padding": "A reward or a value of 0 is data. Take the mask from batch.mask.",
    "lambda-ignored": "λ is ignored. If the code supports one value, pin it with lam=.",
    "gamma-ignored": "The code has a γ of its own. If that is intended, pin it with gamma=.",
    "gamma-missing-from-trace": "γ is missing from the trace. If the code has no discount by "
    "design, pin gamma=1.",
    "gamma-missing-from-bootstrap": "Multiply V(s′) by γ.",
    "stale-value-targets": "Add the values to the advantages just computed, before any "
    "normalising.",
    "swapped-outputs": "Return (advantages, value targets), in that order.",
    "action-dependent-baseline": "A baseline may depend on the state and the past, but not on the "
    "action or the next state.",
    "same-batch-baseline": "The baseline is fitted on the batch that it is applied to, so it "
    "depends on each action. Leave the episode out, or use an earlier batch.",
    "bootstrap-from-padding": "The last step of an episode bootstraps from padding. Use "
    "`next_values`, masked where the step terminated.",
    "bootstrap-from-masked-value": "The value at a masked step is zeroed and then bootstrapped "
    "from. Keep it, or skip the step altogether.",
    "return-reset-at-masked-tokens": "Carry the sum across masked tokens inside an episode.",
    "normalised-within-episode": "Normalising within an episode can even reverse the gradient.",
    "divided-by-group-deviation": "That favours the prompts whose rewards vary least.",
    "groups-pooled": "Take the mean and the deviation within each prompt's group. If the code "
    "is only ever given one group, pass a batch= of the group's size.",
    "baseline-missing": "Subtract the mean of the group's returns.",
    "deviation-missing": "Divide by the standard deviation.",
    "signal-from-tied-rewards": "The rewards are cast to a lower precision, and the rounding of "
    "their mean is divided by ε. Keep their dtype, or give tied groups 0.",
    "close-rewards-distorted": "Add ε to the deviation or to the variance, and do nothing else.",
    "divided-by-episode-length": "Long episodes count for less. Divide by a constant.",
    "micro-batch-token-mean": "The gradient depends on how the batch is split. Divide every "
    "micro-batch by the whole batch's count.",
    "cut-answers-in-divisor": "Count only the tokens that stay in the loss.",
    "end-token-masked": "The last action is a choice too. Keep it in the mask.",
    "padding-in-loss": "Multiply each term by the mask.",
    "logits-off-by-one": "The logits at a position must score the action taken there.",
    "log-softmax-missing": "Normalise the logits with log_softmax.",
    "probability-for-log-probability": "Weigh log π, or the ratio, and not π itself.",
    "temperature-mismatch": "Score with the temperature that the sampler used: logits / T.",
    "mask-missing-in-update": "Mask the illegal actions' logits in the update, as the sampler did.",
    "clipped-action-scored": "Score the Gaussian draw, not the action that the environment got.",
    "tanh-correction-mismatch": "Use the same tanh correction in the old and the new "
    "log-probability.",
    "wrong-old-log-probability": "Compute the old and new log-probabilities alike, constants too.",
    "mean-over-action-dimensions": "Sum the log-probabilities over the action's dimensions.",
    "advantage-not-detached": "Detach the advantage.",
    "target-not-detached": "Detach the critic's target.",
    "flipped-critic-sign": "The critic is pushed away from its target.",
    "outer-product-broadcast": "Shape (N,) is broadcast against (N, 1), which pairs every step "
    "with every other. Give both the same shape.",
    "flipped-sign": f"It descends the return. {_ADAPTER}: a loss is minimised, while weights and "
    "gradients point uphill.",
    "flipped-entropy-sign": "The entropy bonus is a penalty.",
    "entropy-of-taken-action": "Sum −π log π over all the actions.",
    "max-for-min-in-clip": "The clip takes the max where PPO takes the min.",
    "clip-without-minimum": "Take the minimum of the clipped and the unclipped objective.",
    "minimum-before-advantage": "Multiply by the advantage first, and then take the minimum.",
    "clip-missing": "Nothing clips the ratio.",
    "wrong-clip-range": "The clip's range is not the one that was declared, or a usual one.",
    "dual-clip": "Negative advantages are clipped at large ratios too.",
    "importance-ratio-missing": "The ratio is always 1. Compare with the log-probability that was "
    "stored when the action was taken.",
    "importance-ratio-inverted": "The ratio is new over old: exp(logp − old_logp).",
    "ratio-to-reference-policy": "The ratio is to the policy that acted: use old_logp.",
    "importance-ratio-squared": "The ratio is applied twice.",
    "importance-weight-not-detached": "Either weigh the advantage by the ratio, or log π by the "
    "detached ratio, and not log π by a ratio that has a gradient.",
    "clipped-importance-weight": "The weight is capped, where a clip would stop the gradient.",
    "sequence-level-ratio": "Take exp(logp − old_logp) token by token.",
    "ratio-per-head": "Sum the heads' log-probabilities first, and clip the one joint ratio.",
    "kl-estimate-as-loss": "Use k2 as the loss, or put k1 in the reward.",
    "flipped-kl-sign": "The KL penalty is a bonus.",
    "reset-step-as-transition": "Under next-step autoreset, mask or drop the step after each end.",
    "undeclared-term": "Give each term's coefficient as entropy= or kl=.",
}

# Departures whose bias in direction vanishes as the batch grows, or that are chosen with open eyes.
PRACTICES = (
    "whitened-advantages",
    "token-mean",
    "last-step-dropped",
    "truncated-step-dropped",
    "cut-answers-dropped",
    "td-on-lambda-return",
    CLIPPED,
    DROPPED_DISCOUNT,
)

# Differences that were measured and follow no known pattern. `allow` can't accept them.
GENERAL = (
    "wrong-coefficient",
    "wrong-bootstrap",
    "depends-on-other-episode",
    "depends-on-padding",
    "not-linear",
    "extra-baseline",
    "wrong-scale",
    "wrong-score",
    "wrong-ratio-weight",
    "wrong-regulariser",
    "wrong-value-targets",
    "wrong-critic-gradient",
    UNEXPLAINED,
)


@dataclass(frozen=True)
class Finding:
    """`text` says what was measured and what it should be. A `practice` is not a fault.

    `name` may be any name. If it is not in FAULTS, the text should also say what to do.
    """

    name: str
    text: str
    practice: bool = False


FLIPPED_SIGN = Finding("flipped-sign", "Every weight has the opposite of the right sign.")
