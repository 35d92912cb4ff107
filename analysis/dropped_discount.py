"""What happens when the update leaves out gamma^t, as most deep RL code does?

The two small models are after Nota and Thomas (2020).
"""

import numpy as np
from _study import TRUTH, Result, key, label, main, panels, ticks
from scipy.special import expit

import tabpg
from tabpg.report import style

DROPPED = "reinforce:discount_states=false"
ORDINARY = ["world-4x3", "frozen-lake", "gridworld-4x4"]
GAMMA = 0.9  # At which the angles are reported.


def update(mdp: tabpg.MDP, theta: np.ndarray) -> np.ndarray:
    return tabpg.moments(mdp, tabpg.Gibbs(mdp.features, theta), DROPPED).mean


def short(mdp: tabpg.MDP) -> str:
    return f"{mdp.name} (gamma = {mdp.gamma})"


def study(quick: bool) -> Result:
    figure, (left, middle, right) = panels(3)

    # Round a closed loop, a gradient does no work. The trapezium rule is excellent on a circle.
    pair = tabpg.load("dropped-discount")
    turn = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    loop = 2 * np.stack([np.cos(turn), np.sin(turn)], axis=1)
    tangent = loop[:, ::-1] * [-1, 1]
    fields = {
        "gradient": tabpg.landscape(pair, None, loop).gradient,
        "without γᵗ": np.array([update(pair, theta) for theta in loop]),
    }
    work = {}
    for (name, field), look in zip(fields.items(), [TRUTH, style.line(1)], strict=True):
        slope = np.sum(field * tangent, axis=1)
        closed = np.append(slope, slope[0])
        work[name] = np.append(0, np.cumsum(closed[1:] + closed[:-1]) * np.pi / len(turn))
        left.plot(np.linspace(0, 360, len(closed)), work[name], **look, label=name)
        left.plot(360, work[name][-1], "o", color=look["color"], markersize=5)
    x = "degrees round the circle |θ| = 2"
    label(left, "The update is not a gradient", short(pair), x, "climb so far: ∫ update · dθ")
    ticks(left.xaxis, [0, 90, 180, 270, 360])
    key(left, "upper center")
    left.set_ylim(top=0.38)

    worst, chances = tabpg.load("dropped-discount-worst"), {}
    settings = {"updates": 200, "rate": 0.5, "seeds": 1, "expected": True, "thetas": True}
    for name, spec, look in zip(fields, ["exact", DROPPED], [TRUTH, style.line(1)], strict=True):
        run = tabpg.train(worst, None, spec, record_every=10 if quick else 1, **settings)
        chances[name] = expit(run.thetas[0, :, 0])
        middle.plot(run.updates, chances[name], **look, label=name)
    x, y = "updates, without noise", "P(the better action)"
    label(middle, "It can find the worst policy", short(worst), x, y)
    key(middle, "center right")

    gammas = np.union1d(np.linspace(0.5, 1, 3 if quick else 51), GAMMA)
    angles = {}
    for index, name in enumerate(ORDINARY):
        models = [tabpg.load(name).replace(gamma=gamma) for gamma in gammas]
        angles[name] = np.array([tabpg.moments(mdp, None, DROPPED).angle for mdp in models])
        right.plot(
            gammas,
            angles[name],
            **style.line(index) | {"color": style.colour([0, 2, 3][index])},
            label=name,
        )
    label(right, "With a table, it still climbs", "uniform policy", "γ", "degrees off the gradient")
    ticks(right.yaxis, [0, 30, 60, 90])
    right.set_ylim(0, 90)
    key(right, "upper right")

    findings = {
        "climb round the loop without gamma^t": work["without γᵗ"][-1],
        "P(the better action) by the gradient": chances["gradient"][-1],
        "P(the better action) without gamma^t": chances["without γᵗ"][-1],
    }
    at = np.searchsorted(gammas, GAMMA)
    findings |= {f"{name}: degrees at gamma {GAMMA}": angles[name][at] for name in ORDINARY}
    curves = {"climb": work, "updates": run.updates, "P(the better action)": chances}
    return Result(figure, findings, curves | {"gamma": gammas, "degrees": angles})


if __name__ == "__main__":
    main(study)
