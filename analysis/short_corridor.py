"""What do Sutton and Barto's short-corridor figures look like with J computed exactly?

They are Example 13.1 and Figures 13.1 and 13.2 of the second edition. The book plots sampled
returns and learns its baseline. Here each run is scored exactly, and the baseline is the true V.
"""

import numpy as np
from _study import BEST, GUIDE, TRUTH, Result, key, label, main, panels, ticks
from matplotlib.axes import Axes
from scipy.optimize import minimize_scalar
from scipy.special import logit

import tabpg
from tabpg.report import style

SEEDS, EPISODES, EVERY, START = 1000, 1000, 10, 0.05
PLAIN, BASELINE = "reinforce", "reinforce:baseline=value"
NAMES = {PLAIN: "no baseline", BASELINE: "baseline V"}
SOLVED = -13  # A run succeeds if its last J is above this.


def value(mdp: tabpg.MDP, right: np.ndarray) -> np.ndarray:
    return tabpg.landscape(mdp, None, np.multiply.outer(logit(right), [1, 0])).J


def learn(mdp: tabpg.MDP, spec: str, power: int) -> np.ndarray:
    """J of each run at every record, with the rate 2^−power. A lost run ranks last."""
    policy = tabpg.Gibbs(mdp.features, [logit(START), 0])
    run = tabpg.train(mdp, policy, spec, EPISODES, 1, 2.0**-power, seeds=SEEDS, record_every=EVERY)
    return np.nan_to_num(run.J, nan=-1e9)


def rate(power: int) -> str:
    return "2⁻" + str(power).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))


def band(ax: Axes, J: np.ndarray, index: int, name: str) -> np.ndarray:
    episodes = np.linspace(0, EPISODES, J.shape[1])
    low, median, high = quartiles = np.quantile(J, [0.25, 0.5, 0.75], axis=0)
    ax.plot(episodes, median, **style.line(index), label=name)
    ax.fill_between(episodes, low, high, color=style.colour(index), alpha=0.18, linewidth=0)
    return quartiles


def study(quick: bool) -> Result:
    mdp = tabpg.load("short-corridor")
    figure, (landscape, rates, baseline, safety) = panels(2, rows=2, height=3.1)

    rights = np.linspace(0.03, 0.98, 191)
    best = minimize_scalar(lambda right: -value(mdp, right), bounds=(0.1, 0.9)).x
    findings = {"best P(right)": best}
    landscape.plot(rights, value(mdp, rights), **TRUTH)
    marks = [("best", best, -14, "center"), ("ε-greedy right", 0.95, 0, "right")]
    for name, right, drop, side in [*marks, ("ε-greedy left", 0.05, 0, "left")]:
        J = findings[f"J, {name}"] = float(value(mdp, right))
        landscape.plot(right, J, **BEST, color=style.colour(1))
        offset = {"left": 7, "center": 0, "right": -7}[side], drop
        style.remark(landscape, f"{name}: −{-J:.1f}", (right, J), xytext=offset, ha=side)
    label(landscape, "The best policy is random", mdp.title, "P(right)", "J")
    landscape.set(xlim=(0, 1), ylim=(-90, -8))

    powers = [14, 13, 12, 9] if quick else [14, 13, 12, 11, 10, 9, 8, 7]
    runs = {
        (spec, power): learn(mdp, spec, power) for spec in (PLAIN, BASELINE) for power in powers
    }
    curves = {"P(right)": rights, "J": value(mdp, rights)}
    for index, power in [(2, 12), (0, 13), (3, 14)]:
        name = f"rate {rate(power)}"
        curves[f"reinforce, {name}"] = band(rates, runs[PLAIN, power], index, name)
    for index, (spec, power) in [(0, (PLAIN, 13)), (5, (PLAIN, 9)), (1, (BASELINE, 9))]:
        name = f"{NAMES[spec]}, rate {rate(power)}"
        _, median, _ = curves[name] = band(baseline, runs[spec, power], index, name)
        findings[f"{name}: episodes until the median succeeds"] = EVERY * np.argmax(median > SOLVED)
    titles = ["REINFORCE reaches it slowly", "The speed comes from the rate"]
    for ax, title in zip([rates, baseline], titles, strict=True):
        ax.axhline(findings["J, best"], **GUIDE)
        label(ax, title, f"median and quartiles of {SEEDS:,} runs", "episode", "J")
        ax.set_ylim(-90, -8)
        key(ax, "lower right")

    for index, (spec, name) in enumerate(NAMES.items()):
        solved = [100 * np.mean(runs[spec, power][:, -1] > SOLVED) for power in powers]
        look = style.line(index) | {"marker": style.MARKERS[index], "markersize": 4}
        safety.plot(np.negative(powers), solved, **look, label=name)
        curves[f"{name}: % solved"] = dict(zip(map(rate, powers), solved, strict=True))
        findings[f"{name}, rate {rate(9)}: runs that succeed, %"] = solved[powers.index(9)]
    setting, y = f"after {EPISODES:,} episodes", f"runs with J > −{-SOLVED} (%)"
    label(safety, "A baseline makes high rates safer", setting, "rate", y)
    ticks(safety.xaxis, np.negative(powers), [rate(power) for power in powers])
    key(safety, "lower center")
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
