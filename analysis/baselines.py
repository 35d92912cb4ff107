"""How far are V and the textbook's optimal baseline from the baseline of least variance?

The textbook's minimises the variance of each step's term. The true optimum minimises that of their
sum, so the two part where the terms are correlated, as in long episodes among a few states.
"""

import numpy as np
from _study import Result, label, main, panels, shared_key
from scipy.special import logit

import tabpg
from tabpg.report import style

BASELINES = {"value": "V", "weighted": "textbook optimum", "constant": "best single number"}
MODELS, STATES, ACTIONS = 20, 10, 3
SPREAD, RIGHT = 2.0, 0.95  # The policies at which findings are taken.


def excess(mdp: tabpg.MDP, policy: object) -> np.ndarray:
    """How many percent more variance each baseline leaves than the true optimum does."""
    specs = [f"reinforce:baseline={name}" for name in [*BASELINES, "optimal"]]
    variance = np.array([tabpg.moments(mdp, policy, spec).total_variance for spec in specs])
    return 100 * (variance[:-1] / variance[-1] - 1)


def random_excess(spread: float, seed: int) -> np.ndarray:
    mdp = tabpg.garnet(STATES, ACTIONS, branching=3, seed=seed, gamma=0.9)
    logits = np.random.default_rng(seed).normal(0, spread, (STATES, ACTIONS))
    return excess(mdp, tabpg.Softmax(logits))


def study(quick: bool) -> Result:
    spreads = [0.0, SPREAD] if quick else [0.0, 0.5, 1.0, 1.5, SPREAD, 2.5, 3.0]
    tables = np.array([[random_excess(each, seed) for seed in range(MODELS)] for each in spreads])
    low, median, high = np.quantile(tables, [0.25, 0.5, 0.75], axis=1)

    corridor = tabpg.load("short-corridor")
    rights = np.linspace(1 - RIGHT, RIGHT, 7 if quick else 61)
    policies = [tabpg.Gibbs(corridor.features, [logit(right), 0]) for right in rights]
    excesses = np.array([excess(corridor, policy) for policy in policies])

    figure, (left, right) = panels(2, height=3.6)
    for index, name in enumerate(BASELINES.values()):
        left.plot(spreads, median[:, index], **style.line(index), label=name)
        band = {"color": style.colour(index), "alpha": 0.15, "linewidth": 0}
        left.fill_between(spreads, low[:, index], high[:, index], **band)
        right.plot(rights, excesses[:, index], **style.line(index))
    y, setting = "variance above the optimum (%)", f"{MODELS} garnets (gamma = 0.9), with quartiles"
    label(left, "Here the textbook is nearly right", setting, "standard deviation of the logits", y)
    label(right, "Here it can be worse than V", corridor.title, "P(right)", y)
    left.set_ylim(bottom=0)
    right.set(xlim=(0, 1), ylim=(0, None))
    shared_key(left, columns=3)

    names, at = list(BASELINES.values()), spreads.index(SPREAD)
    findings = {f"garnets: {name}, excess %": median[at, i] for i, name in enumerate(names)}
    findings |= {f"corridor: {name}, excess %": excesses[-1, i] for i, name in enumerate(names)}
    garnets = {"spread": spreads, "lower quartile": low, "median": median, "upper quartile": high}
    curves = {"baselines": names, "garnets": garnets, "corridor": {"p": rights, "excess": excesses}}
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
