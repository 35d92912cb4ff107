"""The closed loop of a linear policy: its costs to go, second moments, gradient and Fisher matrix.

Everything acts on z = (x, 1), which makes affine maps linear, and on a stack of k parameter
vectors at once. The arithmetic is analytic in theta, so a complex step differentiates it. No
product runs across the stack, so each row has the same bits alone or among others.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from tabpg.arrays import Flags, Floats
from tabpg.errors import NeverEndsError, PolicyError, TooLargeError
from tabpg.lazy import cached_property
from tabpg.limits import MAX_LQ_TABLE_ENTRIES
from tabpg.linalg.lyapunov import lyapunov, propagate
from tabpg.linalg.semidefinite import damped_solution
from tabpg.lq.policies import BoundLinear
from tabpg.models.lq import LQ, spectral_radius

# An eigenvalue this close to the edge of stability cannot be told from one on it.
EDGE = 1e-12


@dataclass(frozen=True, eq=False)
class Loop:
    """Tables are (k, steps, ...), with a step for each of the horizon's, or one with no horizon."""

    policy: BoundLinear
    thetas: Floats

    def __post_init__(self) -> None:
        lq = self.policy.mdp
        if entries_per_theta(self.policy) > MAX_LQ_TABLE_ENTRIES:
            raise TooLargeError(
                f"A horizon of {lq.horizon:,} with {lq.state_size} state dimensions needs tables "
                f"of more than {MAX_LQ_TABLE_ENTRIES:,} numbers. Shorten it, or discount instead."
            )

    @cached_property
    def A(self) -> Floats:
        A = _bordered(self.policy.mdp.A)
        # With neither a discount nor a horizon, nothing constant may enter a sum.
        A[-1, -1] = self.policy.mdp.gamma < 1 or bool(self.policy.mdp.horizon)
        return A

    @cached_property
    def B(self) -> Floats:
        return _bordered(self.policy.mdp.B)[:, :-1]

    @cached_property
    def start(self) -> Floats:
        """E zzᵀ at step 0."""
        start = _bordered(self.policy.mdp.start)
        start[-1, -1] = self.A[-1, -1]
        return start

    @cached_property
    def feedback(self) -> Floats:
        """(k, time_steps, m, n + 1): the mean action is −feedback @ z."""
        return self.policy.unpack(self.thetas)[0]

    @cached_property
    def std(self) -> Floats:
        return self.policy.unpack(self.thetas)[1]

    @cached_property
    def closed(self) -> Floats:
        """(k, time_steps, n + 1, n + 1): the mean of z′ is closed @ z."""
        return self.A - self.B @ self.feedback

    @cached_property
    def radius(self) -> Floats:
        """(k,): the spectral radius of A − BK, for the first step's gain."""
        return spectral_radius(self.closed[:, 0, :-1, :-1].real)

    @cached_property
    def stable(self) -> Flags:
        """(k,): whether the discount or the horizon outruns the state's growth."""
        lq = self.policy.mdp
        if lq.horizon:
            return np.ones(len(self.thetas), bool)
        return np.sqrt(lq.gamma) * self.radius < 1 - EDGE

    @cached_property
    def shock(self) -> Floats:
        """(k, n + 1, n + 1): the covariance of z′ given z, from noise and exploration."""
        spread = self.B * self.std[:, None]
        return _bordered(self.policy.mdp.noise) + spread @ spread.mT

    @cached_property
    def step_cost(self) -> Floats:
        """(k, time_steps, n + 1, n + 1): the expected reward at z is −zᵀ step_cost z."""
        lq = self.policy.mdp
        cost = _bordered(lq.Q) + self.feedback.mT @ lq.R @ self.feedback
        cost[..., -1, -1] += (self.std**2 * np.diag(lq.R)).sum(axis=1, keepdims=True)
        return cost

    @cached_property
    def cost(self) -> Floats:
        """V(x) = −zᵀ cost z."""
        return self.total_of(self.step_cost, self.policy.mdp.gamma, self.policy.mdp.horizon)

    def total_of(self, step_cost: Floats, discount: float, steps: int | None) -> Floats:
        """The expected discounted sum of any cost from each step on, with a cut at `steps`."""
        if steps is None:
            cost = lyapunov(np.sqrt(discount) * self.closed.mT, step_cost)
            if discount < 1:
                shocks = _inner(cost[:, 0], self.shock)
                cost[:, 0, -1, -1] += discount / (1 - discount) * shocks
            return cost
        moves = np.sqrt(discount) * self.closed[:, :steps].mT
        cost = propagate(moves[:, ::-1], step_cost[:, :steps][:, ::-1], steps)[:, ::-1]
        # A shock adds a constant, which the later steps pass on with only the discount.
        shocks = discount * np.einsum("ktij,kij->kt", cost[:, 1:], self.shock)[..., None, None]
        if steps > 1:
            passing = np.full((len(cost), 1, 1, 1), np.sqrt(discount))
            cost[:, :-1, -1, -1] += propagate(passing, shocks[:, ::-1], steps - 1)[:, ::-1, 0, 0]
        return cost

    @cached_property
    def cost_ahead(self) -> Floats:
        """γ times the next step's `cost`."""
        lq = self.policy.mdp
        return lq.gamma * (shifted(self.cost) if lq.horizon else self.cost)

    @cached_property
    def visits(self) -> Floats:
        """γᵗ E zzᵀ at each step, or its sum over an endless episode."""
        return self.visits_at(self.policy.mdp.gamma, self.policy.mdp.horizon)

    def visits_at(self, discount: float, steps: int | None) -> Floats:
        """The same under another discount, with the episode cut at `steps`."""
        if steps is None:
            entering = self.start + (discount / (1 - discount) if discount < 1 else 0) * self.shock
            return lyapunov(np.sqrt(discount) * self.closed, entering[:, None])
        entering = discount ** np.arange(steps)[:, None, None] * self.shock[:, None]
        entering[:, 0] = self.start
        return propagate(np.sqrt(discount) * np.roll(self.closed, 1, axis=1), entering, steps)

    @cached_property
    def J(self) -> Floats:
        return -_inner(self.cost[:, 0], self.start)

    @cached_property
    def gradient(self) -> Floats:
        return self.gradient_from(self.cost_ahead, self.visits)

    def gradient_from(self, ahead: Floats, visits: Floats) -> Floats:
        """(k, size): Σₜ E[ψ · (r − z′ᵀ aheadₜ z′)], with states weighed by `visits`.

        In the gain this is −2((R + BᵀPB)K − BᵀPA) Σ, after Fazel et al. (2018), with P = `ahead`.
        """
        policy, count = self.policy, len(self.thetas)
        feedback, closed = (table[:, : ahead.shape[1]] for table in (self.feedback, self.closed))
        # PB takes one product for all of a policy's steps, and not a tiny one for each.
        PB = (ahead.reshape(count, -1, len(self.B)) @ self.B).reshape(*ahead.shape[:3], -1)
        pull = policy.mdp.R @ feedback - PB.mT @ closed
        by_gain = 2 * self.by_gain(self.per_layer(pull @ visits))
        if not policy.stds:
            return by_gain
        curvature = np.diag(policy.mdp.R) + np.einsum("ktim,im->ktm", PB, self.B)
        by_std = -2 * self.std * (curvature * visits[..., -1, -1:]).sum(axis=1)
        return np.hstack([by_gain, self.per_std(by_std)])

    @cached_property
    def steps_left(self) -> Floats:
        """(steps,): Σ γᵏ over the steps from each one on."""
        lq = self.policy.mdp
        if lq.horizon:
            return np.cumsum(lq.gamma ** np.arange(lq.horizon))[::-1]
        return np.array([1 / (1 - lq.gamma) if lq.gamma < 1 else 0.0])

    @cached_property
    def entropy(self) -> Floats:
        """(k,): the differential entropy of one action."""
        return np.log(np.sqrt(2 * np.pi * np.e) * self.std).sum(axis=1)

    def entropy_derivative(self, order: int) -> Floats:
        """(k, size): the first or second derivative of Σ γᵗ entropy, by each parameter."""
        derivative = np.zeros(self.thetas.shape)
        of_log = self.per_std(-((-self.std) ** -order))
        derivative[:, -self.policy.stds :] = self.steps_left[0] * of_log
        return derivative

    @cached_property
    def precision(self) -> Floats:
        """(k, m): 1/std², or 1 for a deterministic policy."""
        return self.std**-2 if self.policy.stds else np.ones(self.std.shape)

    @cached_property
    def gain_fisher(self) -> Floats:
        """(k, time_steps, m, f, f): the Fisher matrix has a block for each row of the gain."""
        features = self.policy.features
        moments = features @ self.per_layer(self.visits) @ features.T
        return moments[:, :, None] * self.precision[:, None, :, None, None]

    @cached_property
    def std_fisher(self) -> Floats:
        """(k, stds): the rest of the Fisher matrix, which is diagonal."""
        return 2 * self.steps_left[0] * self.per_std(self.precision)[:, : self.policy.stds]

    def natural(self, gradients: Floats, damping: float = 0.0) -> Floats:
        """(k, size): the shortest solution of (Fisher + damping · I) w = gradient."""
        by_gain, by_std = np.split(gradients, [self.policy.source.gain.size], axis=1)
        blocks = self.gain_fisher
        solved = damped_solution(blocks, by_gain.reshape(*blocks.shape[:-1], 1), damping)
        return np.hstack([solved.reshape(by_gain.shape), by_std / (self.std_fisher + damping)])

    def kl(self, other: "Loop") -> Floats:
        """(k,): KL(this policy ‖ the other), averaged over this one's visits.

        Deterministic policies have none, and get half the mean squared change in the action.
        """
        change = other.feedback - self.feedback
        squares = (change @ self.per_layer(self.visits) * change).sum(axis=(1, 3))
        divergence = other.precision * squares / (2 * (self.steps_left[0] or 1.0))
        if self.policy.stds:
            ratio = self.std / other.std
            divergence += (ratio**2 - 1) / 2 - np.log(ratio)
        return divergence.sum(axis=1)

    @cached_property
    def exploration(self) -> Floats:
        """(k, time_steps, m, n + m + 1): std · ε is this times y = (x, u, 1)."""
        *stack, m, _ = self.feedback.shape
        identity = np.broadcast_to(np.eye(m), (*stack, m, m))
        return np.concatenate([self.feedback[..., :-1], identity, self.feedback[..., -1:]], axis=-1)

    @cached_property
    def log_density(self) -> Floats:
        """(k, time_steps, n + m + 1, n + m + 1): log π(u|x) as a form in y, up to a constant."""
        form = -self.exploration.mT @ (self.precision[:, None, :, None] * self.exploration) / 2
        form[..., -1, -1] -= self.entropy[:, None]
        return form

    def by_gain(self, pushes: Floats) -> Floats:
        """(k, gains): Σ push · ∇u, from Σ push · zᵀ as (k, time_steps, m, n + 1)."""
        return -(pushes @ self.policy.features.T).reshape(len(pushes), -1)

    def sum_scores(self, products: Floats) -> Floats:
        """(k, size): Σ weight · ∇log π, from Σ weight · yyᵀ for each layer."""
        n, m = self.policy.mdp.B.shape
        pushed = self.precision[:, None, :, None] * (self.exploration @ products)
        by_gain = self.by_gain(pushed[..., [*range(n), n + m]])
        squares = (pushed * self.exploration).sum(axis=-1) - products[..., -1, -1:]
        by_std = self.per_std(squares.sum(axis=1) / self.std)
        return np.hstack([by_gain, by_std])

    def per_layer(self, table: Floats) -> Floats:
        """Sum a table over the steps that share a gain. Steps past its end add nothing."""
        if self.policy.time_steps == 1:
            return table.sum(axis=1, keepdims=True)
        return np.pad(table, [(0, 0), (0, self.policy.time_steps - table.shape[1]), (0, 0), (0, 0)])

    def per_std(self, table: Floats) -> Floats:
        """Sum a (k, m) table over the action dimensions that share a std."""
        return table.sum(axis=1, keepdims=True) if self.policy.stds == 1 else table


def entries_per_theta(policy: BoundLinear) -> int:
    """The size of one policy's largest table."""
    lq = policy.mdp
    return (lq.horizon or 1) * (lq.state_size + lq.action_size + 1) ** 2


def shifted(table: Floats) -> Floats:
    """Each step's successor in a (k, steps, ...) table, with 0 after the last."""
    return np.concatenate([table[:, 1:], np.zeros_like(table[:, :1])], axis=1)


def look_ahead(lq: LQ, ahead: Floats) -> Floats:
    """r + E z′ᵀ ahead z′ as a form in (x, u, 1), for each of a stack of forms in z."""
    step = block_diag(np.hstack([lq.A, lq.B]), np.ones((1, 1)))
    form = step.T @ ahead @ step - block_diag(lq.Q, lq.R, np.zeros((1, 1)))
    form[:, -1, -1] += _inner(ahead[:, :-1, :-1], lq.noise)
    return form


def stable_loop(policy: BoundLinear) -> Loop:
    """The loop of the policy's own theta. It raises unless J and the gradient are finite."""
    require_finite_total(policy)
    loop, lq = Loop(policy, policy.theta[None]), policy.mdp
    radius = loop.radius[0]
    if not loop.stable[0]:
        raise PolicyError(
            f"The gain is unstable: A − BK has spectral radius {radius:.6g}, so J is not finite at "
            f"gamma = {lq.gamma:.12g}. Use a stabilising gain such as optimal(lq).policy.gain, a "
            f"gamma below {radius**-2:.6g}, or a horizon."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if not np.isfinite(np.append(loop.gradient, loop.J)).all():
            raise PolicyError(
                f"J overflows, as A − BK has spectral radius {radius:.6g}. Use a stabilising gain "
                "such as optimal(lq).policy.gain, or a shorter horizon."
            )
    return loop


def require_finite_total(policy: BoundLinear) -> None:
    """With neither a discount nor a horizon, refuse whatever keeps the state from settling at 0."""
    lq = policy.mdp
    if lq.gamma < 1 or lq.horizon:
        return
    for present, cause, remedy in [
        (lq.noise.any(), "The noise", "noise=None"),
        (policy.stds, "Exploration", "Deterministic(gain)"),
        (policy.features[:, -1].any(), "A constant feature", "linear features"),
    ]:
        if present:
            raise NeverEndsError(
                f"{cause} costs something at every step, so with gamma = 1 and no horizon J is "
                f"not finite. Set a horizon, lower gamma, or use {remedy}."
            )


def _bordered(matrix: Floats) -> Floats:
    """With a row and a column of zeros added. `np.pad` takes twenty times as long."""
    bordered = np.zeros((matrix.shape[0] + 1, matrix.shape[1] + 1))
    bordered[:-1, :-1] = matrix
    return bordered


def _inner(left: Floats, right: Floats) -> Floats:
    return (left * right).sum(axis=(-2, -1))
