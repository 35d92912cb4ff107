"""When do finite differences beat likelihood ratios, and what do common random numbers buy?

Each estimator gets the same number of environment steps. Biases are exact, and variances sampled.
"""

import numpy as np
from _study import BEST, Result, label, main, panels, shared_key, ticks

import tabpg
from tabpg.report import style

BUDGET = 100_000
DRAWS = 20_000
RATIOS = {"REINFORCE": "reinforce", "REINFORCE less V": "reinforce:baseline=value"}
DIFFERENCES = {"differences, independent": False, "differences, common numbers": True}


def error(mdp: object, policy: object, estimator: object) -> float:
    """The root mean squared error within the budget, in percent of the gradient's norm."""
    exact = tabpg.moments(mdp, policy, estimator)
    run = tabpg.sample(mdp, policy, estimator, n=DRAWS)
    estimates = BUDGET / (run.steps / DRAWS)
    squared = np.sum(exact.bias**2) + run.variance.sum() / estimates
    return 100 * np.sqrt(squared) / np.linalg.norm(exact.target)


def study(quick: bool) -> Result:
    corridor, control = tabpg.load("short-corridor"), tabpg.load("lq-scalar", horizon=20)
    cases = [
        (corridor, None, np.geomspace(0.01, 1.2, 19), "Discrete actions: small steps are noisy"),
        (
            control,
            tabpg.Gaussian(0.2, 0.5),
            np.geomspace(0.005, 0.3, 19),
            "Smooth paths: common numbers win",
        ),
    ]
    figure, axes = panels(2, height=3.9, sharey=True)
    findings, curves = {}, {}
    for ax, (mdp, policy, steps, title) in zip(axes, cases, strict=True):
        found = curves[mdp.name] = {"step": steps}
        for index, (name, common) in enumerate(DIFFERENCES.items()):
            estimators = [tabpg.FiniteDifference(step=step, common=common) for step in steps]
            errors = found[name] = [error(mdp, policy, each) for each in estimators]
            ax.loglog(steps, errors, **style.line(index), label=name)
            ax.plot(steps[np.argmin(errors)], min(errors), **BEST, color=style.colour(index))
            findings[f"{mdp.name}: least error of {name}, %"] = min(errors)
        for index, (name, spec) in enumerate(RATIOS.items(), start=2):
            found[name] = findings[f"{mdp.name}: error of {name}, %"] = error(mdp, policy, spec)
            ax.axhline(found[name], **style.line(index), label=name)
        y = f"RMS error after {BUDGET:,} steps (%)" if ax is axes[0] else ""
        label(ax, title, mdp.title, "size of the perturbation", y)
        ticks(ax.xaxis, [step for step in (0.01, 0.03, 0.1, 0.3, 1) if step <= steps[-1]])

    ticks(axes[0].yaxis, [1, 3, 10, 30, 100, 300])
    shared_key(axes[0], columns=2)
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
