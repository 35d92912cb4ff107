"""When is the best policy stochastic, and when does it depend on the step?

A policy that sees the state and the step never needs to randomise. Here each is hidden in turn.
"""

import numpy as np
from _study import BEST, GUIDE, TRUTH, Result, key, label, main, panels, ticks
from scipy.optimize import minimize_scalar
from scipy.special import softmax

import tabpg
from tabpg.report import style

HORIZON = 10
# An asset pays 1 for each step that it is held, and 10 when it is sold.
ASSET = [("owned", "sell", "sold", 1, 10), ("owned", "hold", "owned", 1, 1)]


def value(mdp: tabpg.MDP, chance: float) -> float:
    """J when the first action has this chance at every state and step."""
    return tabpg.solve(mdp, tabpg.Direct([[chance, 1 - chance]] * mdp.n_observations)).J


def study(quick: bool) -> Result:
    pair = tabpg.load("aliased-pair")
    asset = tabpg.MDP.from_outcomes(ASSET, gamma=1, horizon=HORIZON, name="hold-or-sell")
    chances = np.linspace(0, 1, 11 if quick else 101)
    figure, (left, middle, right) = panels(3)
    findings, curves = {}, {"chance": chances}

    for ax, mdp, hidden in [(left, pair, "state"), (middle, asset, "step")]:
        values = curves[mdp.name] = [value(mdp, chance) for chance in chances]
        best = minimize_scalar(lambda chance, mdp=mdp: -value(mdp, chance), bounds=(0, 1))
        fixed, informed = max(values[0], values[-1]), tabpg.optimal(mdp).J
        findings |= {
            f"{mdp.name}: J of the best deterministic policy": fixed,
            f"{mdp.name}: best chance": best.x,
            f"{mdp.name}: J at that chance": round(-best.fun, 9) + 0.0,
            f"{mdp.name}: J with the {hidden} in view": informed,
        }
        ax.plot(chances, values, **TRUTH)
        ax.plot(best.x, -best.fun, **BEST, color=style.colour(1))
        style.remark(ax, "best coin", (best.x, -best.fun), xytext=(0, 10), ha="center")
        ax.axhline(fixed, **GUIDE)
        style.remark(ax, "best deterministic policy", (0.5, fixed), xytext=(0, -9), ha="center")
        ax.margins(y=0.12)
        ax.axhline(informed, **GUIDE)
        style.remark(ax, f"with the {hidden} in view", (0.5, informed), xytext=(0, 8), ha="center")
        label(
            ax,
            f"Blind to the {hidden}, toss a coin",
            mdp.title,
            f"P({mdp.action_names[0]})",
            "J",
            grid=None,
        )

    steps = np.arange(HORIZON)
    shapes = {"a policy per step": (HORIZON, 2, 2), "one policy for all steps": (2, 2)}
    for index, (name, shape) in enumerate(shapes.items()):
        policy = tabpg.Softmax(np.zeros(shape))
        run = tabpg.train(asset, policy, "exact", 2000, rate=0.1, optimizer="adam", seeds=1)
        selling = np.broadcast_to(softmax(run.theta[0], axis=-1)[..., 0, 0], HORIZON)
        look = style.line(index) | {"marker": style.MARKERS[index], "markersize": 4}
        right.plot(steps + 1, selling, **look | {"color": style.colour(2 - index)}, label=name)
        curves[f"P(sell), {name}"] = selling
        findings[f"J learned by {name}"] = run.J[0, -1]
    label(
        right, "Gradient ascent finds both", asset.title, "step", "P(sell), as learned", grid=None
    )
    ticks(right.xaxis, steps + 1)
    key(right, "upper left")
    return Result(figure, findings, curves)


if __name__ == "__main__":
    main(study)
