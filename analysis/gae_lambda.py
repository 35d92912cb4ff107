"""How do GAE's bias and variance depend on lambda and on the critic's error?

The critic is V plus one fixed draw of noise. Its error is the noise's root mean square, as a share
of V's standard deviation over the states.
"""

import numpy as np
from _study import BEST, Result, label, main, panels, shared_key, ticks

import tabpg
from tabpg.report import style

ERRORS = [0, 10, 30, 100]  # In percent.
BATCH = 1000


def study(quick: bool) -> Result:
    mdp = tabpg.load("world-4x3")
    truth, live = tabpg.solve(mdp), ~mdp.terminal
    size = np.linalg.norm(truth.gradient)
    noise = np.random.default_rng(0).normal(size=mdp.n_states) * live
    noise *= truth.V[live].std() / np.sqrt(np.mean(noise[live] ** 2))

    lams = 1 - np.linspace(1, 0, 8 if quick else 81) ** 2  # Denser where the curves bend.
    figure, (left, middle, right) = panels(3, sharex=True)
    findings, curves = {}, {"lambda": lams}
    for index, error in enumerate(ERRORS):
        critic = truth.V + error / 100 * noise
        exact = [tabpg.moments(mdp, None, tabpg.GAE(lam=lam, critic=critic)) for lam in lams]
        bias = np.array([100 * np.linalg.norm(each.bias) / size for each in exact])
        variance = np.array([each.total_variance for each in exact])
        total = np.array([100 * np.sqrt(each.mse(BATCH)) / size for each in exact])
        best = tabpg.best_lambda(mdp, None, critic, batch=BATCH)
        least = 100 * np.sqrt(best.mse) / size

        name = f"critic off by {error}%" if error else "exact critic"
        left.plot(lams, bias, **style.line(index), label=name)
        middle.semilogy(lams, variance, **style.line(index))
        right.semilogy(lams, total, **style.line(index))
        right.plot(best.lam, least, **BEST, color=style.colour(index))
        curves[name] = {"bias %": bias, "variance": variance, "error %": total}
        if error:
            findings[f"{name}: bias at lambda 0, %"] = bias[0]
        else:
            findings[f"{name}: variance at lambda 1 over 0"] = variance[-1] / variance[0]
        findings[f"{name}: best lambda"] = best.lam

    label(left, "Bias falls with λ", mdp.title, "λ", "bias (% of the gradient)")
    label(middle, "Variance soars near λ = 1", mdp.title, "λ", "variance of one estimate")
    setting = f"batches of {BATCH:,}; dots mark the best λ"
    label(right, "A worse critic needs a higher λ", setting, "λ", "RMS error (% of the gradient)")
    ticks(middle.yaxis, [2, 5, 10, 20, 50])
    ticks(right.yaxis, [5, 10, 20, 50, 100, 200])
    shared_key(left, columns=4)
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
