"""How do RLOO, Dr. GRPO and GRPO differ, by group size, difficulty and length?

Answers are right or wrong. Every figure is exact, for one on-policy step with no clip or KL term.
"""

import numpy as np
from _study import Result, label, main, panels, shared_key, ticks
from scipy.special import logit

import tabpg
from tabpg.report import style

GROUP = 8
ESTIMATORS = {
    "RLOO": lambda group: tabpg.RLOO(group=group),
    "Dr. GRPO": lambda group: tabpg.DrGRPO(group=group),
    "GRPO": lambda group: tabpg.GRPO(group=group),
    "GRPO, no division by length": lambda group: tabpg.GRPO(group=group, length="none"),
}
# Curves often coincide, so the first is a wide, pale band on which the others show.
LOOKS = [
    {"color": style.colour(5), "linewidth": 4, "alpha": 0.7},
    {"color": style.INK, "linewidth": 1.2},
]
LOOKS += [{"color": style.colour(1)}, {"color": style.colour(2), "linewidth": 2}]


def prompt(**lengths: int) -> tabpg.MDP:
    """The first token chooses an answer, of so many tokens. Only the answer "right" pays."""
    rows = []
    for answer, length in lengths.items():
        states = ["prompt", *(f"{answer} {token}" for token in range(1, length)), "end"]
        for token in range(length):
            paid = answer == "right" and token == length - 1
            rows.append((states[token], answer, states[token + 1], 1, float(paid)))
    return tabpg.MDP.from_outcomes(rows, start="prompt", gamma=1)


def weight(estimator: object, chance: float) -> float:
    """The expected update over the gradient, on a prompt that is answered with this chance."""
    policy = tabpg.Softmax([[logit(chance), 0], [0, 0]])
    exact = tabpg.moments(prompt(right=1, wrong=1), policy, estimator)
    return exact.mean[0, 0] / exact.target[0, 0]


def penalty(estimator: object, length: int) -> float:
    """The push on a wrong answer of this length, over that on a wrong answer of one token."""
    _, short, long = tabpg.moments(prompt(right=2, short=1, long=length), None, estimator).mean[0]
    return long / short


def study(quick: bool) -> Result:
    chances = np.linspace(0.02, 0.98, 5 if quick else 49)
    lengths = [1, 2, 4, 8] if quick else list(range(1, 9))
    groups = [2, 4, 16, 64] if quick else [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    tree = tabpg.token_tree(prompts=2, max_length=4, difficulty=[0.5, 0.97], shared=True)

    figure, (difficulty, length, angle, noise) = panels(2, rows=2, height=3.2)
    curves = {"chance": chances, "length": lengths, "group": groups}
    for index, (name, of) in enumerate(ESTIMATORS.items()):
        exact = [tabpg.moments(tree, None, of(group)) for group in groups]
        found = curves[name] = {
            "weight": [weight(of(GROUP), chance) for chance in chances],
            "penalty": [penalty(of(GROUP), each) for each in lengths],
            "degrees": [each.angle for each in exact],
            "noise": [group / each.snr for group, each in zip(groups, exact, strict=True)],
        }
        look = style.line(index) | LOOKS[index]
        difficulty.plot(chances, found["weight"], **look, label=name)
        length.plot(lengths, found["penalty"], **look)
        angle.semilogx(groups, found["degrees"], **look)
        noise.semilogx(groups, found["noise"], **look)

    single, sizes = f"one prompt, groups of {GROUP}", "a middling and a hard prompt, shared policy"
    x, y = "chance of a right answer", "mean update / gradient"
    label(difficulty, "GRPO stresses easy and hard prompts", single, x, y)
    x, y = "tokens in a wrong answer", "penalty / that of 1 token"
    label(length, "GRPO spares long wrong answers", single, x, y)
    label(
        angle, "Larger groups don't cure the bias", sizes, "group size", "degrees off the gradient"
    )
    y = "group × variance / |mean|²"
    label(noise, "Large groups waste episodes", sizes, "group size", y)
    for ax in (difficulty, length, noise):
        ax.set_ylim(bottom=0)
    for ax in (angle, noise):
        ticks(ax.xaxis, [2, 4, 8, 16, 32, 64])
    shared_key(difficulty, columns=4)

    rloo, scaled, grpo, unscaled = (curves[name] for name in ESTIMATORS)
    findings = {
        "Dr. GRPO: weight": scaled["weight"][0],
        "GRPO: weight at chance 0.5": grpo["weight"][len(chances) // 2],
        "GRPO: weight at chance 0.02": grpo["weight"][0],
        "GRPO: penalty of 8 tokens over 1, %": 100 * grpo["penalty"][-1],
        "GRPO: degrees in groups of 2": grpo["degrees"][0],
        "GRPO: degrees in groups of 64": grpo["degrees"][-1],
        "GRPO, no division by length: degrees in groups of 64": unscaled["degrees"][-1],
        "RLOO: noise in groups of 64 over 4": rloo["noise"][-1] / rloo["noise"][groups.index(4)],
    }
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
