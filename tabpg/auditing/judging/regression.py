"""Quick regressions of weights on rewards and values, before and after the exact diagnosis."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.optimize import least_squares

from tabpg.arrays import Floats, Integers
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.checks.diagnosis.numbers import Blocks, listed
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero
from tabpg.episodes.steps import discounted_sums

_LAGS = 3
_CERTAIN = 6.0  # standard errors


@dataclass(frozen=True)
class WeightFit:
    """weights ≈ `fading`ᵗ × a sum of terms that decays by `carry`, shifted and scaled by batch.

    Unlike the diagnosis, it allows for what a program may do to its rewards. `coefficients` are
    known up to one factor, and `misfit` is relative.
    """

    carry: float
    fading: float
    coefficients: dict[str, float]
    terms: dict[str, Floats]
    misfit: float

    def gamma_on_own_value(self) -> float | None:
        """The discount, if the TD error bootstraps from V(s) in place of V(s′)."""
        c = self.coefficients
        gamma = 1 + float(ratio_or_zero(c["value"], c["reward"]))
        is_blind = abs(c["next value, plain"]) < 1e-4 * abs(c["reward"]) and self.misfit < 1e-3
        return gamma if is_blind and 0.5 < gamma < 0.9999 and self.carry <= gamma + 1e-4 else None

    def rewards(self, ends: tuple[str, ...] = ("terminated", "cut")) -> Floats | None:
        """The rewards as the program uses them, in the critic's units, if they are not as given.

        `ends` are the kinds of last step at which it may pay a bonus.
        """
        c = self.coefficients
        size = c["reward"] + c["sign"]
        unit = -c["value"] if abs(c["value"]) > 1e-4 * abs(size) else size
        if size * unit <= 0:
            return None
        names = [name for name in ("sign", "one") if abs(c[name] / unit) > 1e-4]
        for end in ends:
            if abs(c[end] / unit) > 1e-3:  # With no bonus, a changed reward there is a fault.
                names += [end, f"reward, {end}"]
        if not names and 0.8 < size / unit < 1.25:  # So is a stray γ.
            return None
        return sum(c[name] * self.terms[name] for name in ["reward", *names]) / unit  # type: ignore[return-value]


def fit_weights(
    rollout: Rollout,
    weights: Floats,
    t: Integers,
    traced: Floats | None = None,
    direct: Floats | None = None,
) -> WeightFit:
    """Fit the steps in `rollout.mask`. `traced` is (steps, k) more terms of the sum, and `direct`
    is one more term outside it."""
    r = rollout
    terms = {
        "reward": r.rewards,
        "sign": np.sign(r.rewards),
        "one": np.ones(len(t)),
        "value": r.values,
        "following": r.following(r.values) * r.done,
    }
    for name, steps in {"plain": ~r.ends, "edge": r.edge, "cut": r.cut}.items():
        terms[f"next value, {name}"] = r.next_values * steps
    terms["value, terminated"] = r.values * r.terminated
    terms["next value, terminated"] = r.next_values * r.terminated
    for name, steps in {"terminated": r.terminated, "cut": r.cut}.items():
        terms |= {name: 1.0 * steps, f"reward, {name}": r.rewards * steps}
    if not (r.edge & r.mask).any():  # A bonus at every end could then stand in for a shift.
        terms["cut"] = 0 * terms["cut"]
    table = np.array([*terms.values(), *([] if traced is None else traced.T)])
    ids = np.unique(r.batch[r.mask], return_inverse=True)[1]
    blocks, ones = Blocks(ids), np.ones(len(ids))

    @lru_cache(maxsize=2)  # The search also moves the other constant alone.
    def whitened_sums(carry: float) -> tuple[Floats, Floats]:
        """(steps, k) orthonormal mixes of the centred sums, and what each takes of each sum."""
        sums = discounted_sums(table, np.where(r.ends, 0.0, carry))
        sums = sums if direct is None else np.vstack([sums, direct])
        sums = blocks.without(sums.T[r.mask], ones)
        strengths, directions = np.linalg.eigh(sums.T @ sums)
        firm = strengths > 1e-12 * strengths.max()
        basis = directions[:, firm] / np.sqrt(strengths[firm])
        return sums @ basis, basis

    def solve(constants: Floats) -> tuple[Floats, Floats]:
        """The mix of the sums that is most nearly a multiple of the weights in every batch."""
        sums, basis = whitened_sums(constants[0])
        target = blocks.without((weights / constants[1] ** t)[r.mask], ones)
        left = blocks.without(sums, target)
        mix = np.linalg.eigh(left.T @ left)[1][:, 0]
        mix *= np.copysign(1, target @ sums @ mix)
        return left @ mix, basis @ mix

    def residuals(constants: Floats) -> Floats:
        return solve(constants)[0]

    fit = least_squares(
        residuals, [0.9, 1.0], bounds=([-0.1, 0.3], [1.5, 1.5]), max_nfev=12, ftol=1e-3
    )
    coefficients = dict(zip(terms, solve(fit.x)[1].tolist(), strict=False))
    return WeightFit(
        float(fit.x[0]), float(fit.x[1]), coefficients, terms, float(np.linalg.norm(fit.fun))
    )


def rewards_by_rollout(
    rollout: Rollout, weights: Floats, steps: JudgedSteps, tolerance: float
) -> Floats | None:
    """The rewards in the critic's units, if the program scales either anew for each rollout."""
    rewards = rollout.rewards.copy()
    for window in np.unique(steps.window[rollout.mask]):
        mine = steps.window == window
        part = replace(rollout[mine], last=np.append(rollout.last[mine][:-1], True))
        if part.mask.sum() < 40:
            return None
        if (fit := fit_weights(part, weights[mine], steps.t[mine])).misfit > tolerance:
            return None
        if (scale := ratio_or_zero(fit.coefficients["reward"], -fit.coefficients["value"])) <= 0:
            return None
        rewards[mine] *= scale
    return rewards


def explain_by_lag(rollout: Rollout, weights: Floats, steps: JudgedSteps) -> tuple[str | None, str]:
    """For weights that fit no formula: a fault that no baseline could excuse, if one is certain,
    and a sentence on which rewards they depend on. Rewards are independent, so this is unbiased."""
    r, index = rollout, np.arange(len(weights))
    columns = {"its own reward": r.rewards}
    for lag in [*range(1, _LAGS + 1), *range(-1, -_LAGS - 1, -1)]:
        same = np.roll(r.episode, -lag) == r.episode
        unit = "steps" if abs(lag) > 1 else "step"
        name = f"the reward {abs(lag)} {unit} {'later' if lag > 0 else 'earlier'}"
        columns[name] = np.roll(r.rewards, -lag) * same
    starts = np.append(np.flatnonzero(r.starts), 0)[r.episode + 1]
    columns["the next episode's first reward"] = r.rewards[starts] * (r.row[starts] == r.row)
    order = np.argsort(steps.time)
    neighbour = np.empty_like(index)
    neighbour[order] = np.roll(order, -1)
    foreign = (r.row[neighbour] != r.row) & (steps.window[neighbour] == steps.window)
    columns["the reward of the next environment"] = r.rewards[neighbour] * foreign
    columns = {name: column for name, column in columns.items() if column[r.mask].any()}
    design = np.column_stack([*columns.values(), np.ones(len(index))])[r.mask]
    target = ratio_or_zero(
        weights[r.mask],
        np.sqrt(Blocks(r.batch[r.mask]).slopes(weights[r.mask] ** 2, np.ones(r.mask.sum()))),
    )
    inverse = np.linalg.pinv(design.T @ design)
    fitted = inverse @ design.T @ target
    errors = np.sqrt(inverse.diagonal()) * (target - design @ fitted).std()
    sizes = dict(zip(columns, fitted, strict=False))
    sure = {
        name
        for name, size, error in zip(columns, fitted, errors, strict=False)
        if abs(size) > _CERTAIN * error
    }
    own, later, earlier = (
        sizes.get(name, 0.0)
        for name in ("its own reward", "the reward 1 step later", "the reward 1 step earlier")
    )
    if not sure:
        text = "A step's weight does not depend on its own reward, or on the later ones."
        return ("misaligned-advantages" if errors[0] < 0.1 else None), text
    unit = max(abs(sizes[name]) for name in sure)
    shown = [name for name in columns if name in sure or name in list(columns)[:2]]
    shares = listed([f"{sizes[name] / unit:.2f} of {name}" for name in shown])
    text = f"By regression, a step's weight takes about {shares}."
    if any(sizes[name] > 0.15 * unit for name in sure if "next" in name):
        return "depends-on-other-episode", text
    if own < -0.2 * unit:
        return "flipped-sign", text
    if max(later, earlier) > own + _CERTAIN * 1.5 * errors[0] or (earlier > 0.3 * own > later):
        return "misaligned-advantages", text
    # A whole episode's return has all the earlier rewards alike.
    fall = earlier - sizes[f"the reward {_LAGS} steps earlier"]
    if (
        "the reward 1 step earlier" in sure
        and earlier > 0
        and fall > max(0.4 * earlier, 4 * errors[0])
    ):
        return "misaligned-advantages", text
    return None, text
