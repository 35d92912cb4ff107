"""How does GPOMDP's beta trade bias for variance?

The model and the policy are those of Baxter, Bartlett and Weaver's three-state experiment.
"""

import numpy as np
from _study import BEST, Result, key, label, main, panels, ticks

import tabpg
from tabpg.report import style

PATH = 1000  # The steps in one estimate, which come from the middle of an endless path.
BUDGETS = {"10⁴": 10**4, "10⁵": 10**5, "10⁶": 10**6, "10⁷": 10**7}
BETAS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99]


def study(quick: bool) -> Result:
    mdp = tabpg.load("baxter-three-state")
    policy = tabpg.Gibbs(mdp.features, [1, 1, -1, -1])
    percent = 100 / np.linalg.norm(tabpg.solve(mdp, policy).gradient)
    plain, centred = (
        [tabpg.moments(mdp, policy, f"gpomdp:beta={beta},baseline={baseline}") for beta in BETAS]
        for baseline in ("none", "optimal")
    )
    curves = {
        "bias": [percent * np.linalg.norm(each.bias) for each in plain],
        "noise": [percent * np.sqrt(each.total_variance) for each in plain],
        "noise, best baseline": [percent * np.sqrt(each.total_variance) for each in centred],
    }
    findings = {
        f"{name} at beta {BETAS[at]}, %": values[at]
        for name, values in curves.items()
        for at in (0, -1)
    }

    figure, (left, right) = panels(2, sharex=True)
    memory = 1 / (1 - np.array(BETAS))
    for index, (name, values) in enumerate(curves.items()):
        left.loglog(memory, values, **style.line(index), label=name)
    label(left, "β trades bias for noise", mdp.title, "β", f"% of the gradient, at {PATH:,} steps")
    left.set_ylim(bottom=0.015)
    ticks(left.yaxis, [0.1, 1, 10, 100])
    key(left, "lower left", handlelength=2.6)

    for index, (name, budget) in enumerate(BUDGETS.items()):
        errors = [percent * np.sqrt(each.mse(budget // PATH)) for each in plain]
        best = np.argmin(errors)
        shade = str(0.62 - 0.18 * index)
        right.loglog(memory, errors, color=shade, linewidth=1.6)
        right.plot(memory[best], errors[best], **BEST, color=style.colour(1))
        style.remark(right, f"{name} steps", (memory[-1], errors[-1]), xytext=(4, 0))
        curves[f"error after {budget} steps"] = errors
        findings[f"best beta for {budget:,} steps"] = BETAS[best]
    setting = "no baseline; dots mark the best β"
    label(right, "More steps favour a higher β", setting, "β", "RMS error (% of the gradient)")
    ticks(right.yaxis, [1, 3, 10, 30, 100])
    ticks(right.xaxis, [1, 2, 5, 10, 20, 100], ["0", "0.5", "0.8", "0.9", "0.95", "0.99"])
    return Result(figure, findings, {"beta": BETAS} | curves)


if __name__ == "__main__":
    main(study)
