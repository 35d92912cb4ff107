"""Where does the natural gradient beat the plain one?

Both are followed exactly and in continuous time, where n updates at the rate r take the time n·r.
"""

import numpy as np
from _study import Result, label, main, panels, shared_key, ticks
from scipy.integrate import solve_ivp
from scipy.special import logit

import tabpg
from tabpg.report import style

NAMES = ["plain gradient", "natural gradient"]
DAMPING = 1e-3  # Kakade adds this to the Fisher matrix's diagonal.
STARTS = [(0.0, 0.5), (0.1, 1.0), (0.7, 1.0), (0.8, 0.5)]  # Of (gain, std).
LAST_STD = 0.05


def plateau(mdp: tabpg.MDP, natural: bool, times: np.ndarray) -> tuple[np.ndarray, float]:
    """J at the given times, and the time at which it passes 1.5."""

    def at(theta):
        return tabpg.solve(mdp, tabpg.Gibbs(mdp.features, theta))

    def velocity(time, theta):
        truth = at(theta)
        metric = truth.fisher + DAMPING * np.eye(2) if natural else np.eye(2)
        return np.linalg.solve(metric, truth.gradient)

    def halfway(time, theta):
        return at(theta).J - 1.5

    settings = {"method": "LSODA", "t_eval": times, "events": halfway, "rtol": 1e-7, "atol": 1e-9}
    flow = solve_ivp(velocity, (0, times[-1]), logit([0.8, 0.1]), **settings)
    return tabpg.landscape(mdp, None, flow.y.T).J, flow.t_events[0][0]


def descent(lq: tabpg.LQ, natural: bool, start: tuple[float, float]) -> np.ndarray:
    """(std, gain) along the flow. The std only ever falls, so it can serve as the clock."""

    def slope(std, gain):
        truth = tabpg.solve(lq, tabpg.Gaussian(gain[0], std))
        step = truth.natural_gradient if natural else truth.gradient
        return step[0] / step[1]

    stds = np.linspace(start[1], LAST_STD, 60)
    return np.array([stds, *solve_ivp(slope, stds[[0, -1]], start[:1], t_eval=stds, rtol=1e-5).y])


def study(quick: bool) -> Result:
    figure, (left, right) = panels(2, height=3.8)
    kakade, lq = tabpg.load("kakade-two-state"), tabpg.load("lq-scalar")
    times, best = np.geomspace(0.01, 1e8, 60 if quick else 600), tabpg.optimal(lq).gain.item()
    findings, curves = {}, {"time": times}

    for natural, name in enumerate(NAMES):
        curves[name], escape = plateau(kakade, bool(natural), times)
        findings[f"{name}: time to leave the plateau"] = escape
        left.semilogx(times, curves[name], **style.line(natural), label=name)
    label(left, "Natural steps skip the plateau", kakade.title, "time (updates × rate)", "J")

    gains, stds = np.meshgrid(np.linspace(-0.08, 0.88, 41), np.linspace(0.01, 1.1, 41))
    surface = tabpg.landscape(lq, tabpg.Gaussian(0, 1), np.stack([gains, stds], axis=-1))
    right.contour(gains, stds, np.log(-surface.J), 12, colors="0.85", linewidths=0.7)
    for natural, name in enumerate(NAMES):
        paths = [descent(lq, bool(natural), start) for start in STARTS[: 1 if quick else None]]
        for std, gain in paths:
            right.plot(gain, std, **style.line(natural))
            right.plot(gain[0], std[0], "o", color=style.INK, markersize=4)
        curves[f"{name}: std and gain"] = paths
        left_over = (paths[0][1, -1] - best) / (STARTS[0][0] - best)
        findings[f"{name}: gain's error left at std {LAST_STD}, %"] = 100 * left_over
    right.plot(best, 0, "*", color=style.INK, markersize=11, clip_on=False, zorder=3)
    y = "std of the actions"
    label(right, "They tune the gain while exploring", lq.title, "gain", y, grid=None)
    style.remark(right, "best", (best, 0), xytext=(8, 7))
    right.set_ylim(0, 1.1)
    ticks(left.yaxis, [1, 1.5, 2])
    shared_key(left, columns=2)
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
