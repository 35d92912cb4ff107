"""How much does each classic trick cut the variance, from total return to all actions?

Every rung is unbiased, the critics are exact, and the policy is uniform.
"""

import numpy as np
from _study import Result, label, main, panels, shared_key, ticks

import tabpg
from tabpg.report import style

RUNGS = {
    "total return": "total-return",
    "reward to go": "reinforce",
    "less the baseline V": "reinforce:baseline=value",
    "TD error": "actor-critic",
    "true advantage": "q-critic:baseline=value",
    "all actions": "all-actions",
}
MODELS = ["short-corridor", "world-4x3", "frozen-lake"]


def study(quick: bool) -> Result:
    figure, axes = panels(len(MODELS), height=3.2, sharex=True, sharey=True)
    findings, curves = {}, {"rungs": list(RUNGS)}

    for ax, name in zip(axes, MODELS, strict=True):
        mdp = tabpg.load(name)
        exact = [tabpg.moments(mdp, None, spec) for spec in RUNGS.values()]
        variance = np.array([each.total_variance for each in exact])
        chance = np.array([each.sources.transitions.sum() for each in exact])
        curves[name] = {"variance": variance, "from transitions": chance}
        for step, what in enumerate(["reward to go", "baseline", "TD error"]):
            findings[f"{name}: cut by {what}"] = variance[step] / variance[step + 1]
        findings[f"{name}: cut by the whole ladder"] = variance[0] / variance[-1]

        rows, share = np.arange(len(RUNGS)), variance / variance[0]
        ax.plot(
            share, rows, **style.line(0), marker="o", label="variance of one episode's estimate"
        )
        if chance.any():
            hollow = style.points(1) | {"markerfacecolor": "none", "markersize": 7}
            ax.plot(chance / variance[0], rows, **hollow, label="its part from random transitions")
        for row in rows[1:]:
            cut = 1 / share[row]
            text = f"÷ {cut:.1f}" if cut < 10 else f"÷ {cut:.0f}"
            style.remark(ax, text, (share[row], row), xytext=(8, -6))
        point = f"{variance[0] / variance[-1]:.0f} times less in all"
        label(ax, point, mdp.title, "variance / that of total return", "", grid="y")
        ax.tick_params(axis="y", length=0)

    axes[0].set(xscale="log", xlim=(8e-4, 4.5))
    ticks(axes[0].xaxis, [0.001, 0.01, 0.1, 1])
    style.name_rows(axes[0], list(RUNGS))
    shared_key(axes[-1], columns=2)
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
