"""How does variance grow with the horizon, and with the discount?

The forest never ends and pays about the same at every step, so the powers show cleanly.
"""

import numpy as np
from _study import TRUTH, Result, label, main, panels, shared_key, ticks
from matplotlib.ticker import NullLocator

import tabpg
from tabpg.report import style

ESTIMATORS = {
    "reward to go": "reinforce",
    "less the baseline V": "reinforce:baseline=value",
    "TD error": "actor-critic",
}
SIGNAL = "squared norm of the gradient"


def measure(models: list[tabpg.MDP]) -> dict[str, np.ndarray]:
    found = {
        name: np.array([tabpg.moments(mdp, None, spec).total_variance for mdp in models])
        for name, spec in ESTIMATORS.items()
    }
    return found | {SIGNAL: np.array([np.sum(tabpg.solve(mdp).gradient ** 2) for mdp in models])}


def study(quick: bool) -> Result:
    lengths = [10, 100, 500, 1000] if quick else [3, 5, 10, 20, 50, 100, 200, 500, 1000]
    forest = tabpg.load("forest")
    cut = measure([forest.replace(gamma=1, horizon=length) for length in lengths])
    discounted = measure([forest.replace(gamma=1 - 1 / length) for length in lengths])

    figure, (left, right) = panels(2, height=3.8, sharex=True, sharey=True)
    findings = {}
    for ax, what, found in [(left, "horizon", cut), (right, "discount", discounted)]:
        for index, (name, values) in enumerate(found.items()):
            look = TRUTH | {"linewidth": 0.9} if name == SIGNAL else style.line(index)
            ax.loglog(lengths, values, **look, label=name)
            power = np.log(values[-1] / values[-2]) / np.log(lengths[-1] / lengths[-2])
            if name != SIGNAL:
                findings[f"{what}: power of {name}"] = power
                end = lengths[-1], values[-1]
                style.remark(ax, f"slope {power:.1f}", end, color=style.colour(index))
    for name, spec in ESTIMATORS.items():
        longest = tabpg.moments(forest.replace(gamma=1, horizon=lengths[-1]), None, spec)
        findings[f"episodes needed at the longest horizon: {name}"] = longest.episodes_needed(0.1)

    y, x = "variance of one estimate", "effective horizon 1 / (1 − γ)"
    label(left, "Each trick removes a power of H", "forest (gamma = 1)", "horizon H", y)
    label(right, "A discount acts as a horizon", "forest (no horizon)", x, "")
    left.yaxis.set_minor_locator(NullLocator())
    left.set_xlim(right=4500)
    ticks(left.xaxis, [10, 100, 1000])
    shared_key(left, columns=4)
    return Result(figure, findings, {"lengths": lengths, "horizon": cut, "discount": discounted})


if __name__ == "__main__":
    main(study)
