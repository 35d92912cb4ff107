"""The public exact functions, for either kind of model."""

from typing import TYPE_CHECKING, overload

from numpy.typing import ArrayLike

from tabpg.arrays import floats
from tabpg.errors import TabpgError
from tabpg.exact.solution import Solution, solve_tabular
from tabpg.files import FilePath
from tabpg.formats.loading import ModelLike, as_model
from tabpg.limits import within_memory
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import MAX_REWARD
from tabpg.policies.tabular import bind
from tabpg.verbs.problems import AnyPolicy, LQPolicy, TabularPolicy

if TYPE_CHECKING:
    from tabpg.exact.landscapes import Landscape
    from tabpg.exact.optimal.optimum import Optimum
    from tabpg.lq.solution import LQOptimum, LQSolution


@overload
def solve(mdp: MDP, policy: TabularPolicy = None, entropy: float = 0.0) -> Solution: ...
@overload
def solve(mdp: LQ, policy: LQPolicy = None, entropy: float = 0.0) -> "LQSolution": ...
@overload
def solve(
    mdp: FilePath, policy: AnyPolicy = None, entropy: float = 0.0
) -> "Solution | LQSolution": ...
@within_memory
def solve(
    mdp: ModelLike, policy: AnyPolicy = None, entropy: float = 0.0
) -> "Solution | LQSolution":
    """The true J, V, Q, advantage, rho and gradient of a policy.

    Args:
        mdp: A tabular or a linear-quadratic model, or anything that `load` takes.
        policy: Any policy for that kind of model. None is the model's default, such as theta = 0.
        entropy: This multiple of the policy's entropy, in nats, is added to every step's reward.

    Returns:
        A result whose `gradient` has theta's shape. For a tabular model V and rho are (S,) and Q
        is (S, A), and under a horizon V and Q have H as a first axis.

    >>> truth = tabpg.solve(tabpg.load("short-corridor"))
    >>> round(truth.J, 6), truth.gradient.round(6)
    (-12.0, array([ 2., -2.]))
    """
    mdp = as_model(mdp)
    if isinstance(mdp, MDP):
        return solve_tabular(bind(mdp, policy), _bonus(entropy))
    from tabpg.lq.solution import solve_lq

    return solve_lq(mdp, policy, _bonus(entropy))


@overload
def optimal(mdp: MDP, entropy: float = 0.0) -> "Optimum": ...
@overload
def optimal(mdp: LQ, entropy: float = 0.0) -> "LQOptimum": ...
@overload
def optimal(mdp: FilePath, entropy: float = 0.0) -> "Optimum | LQOptimum": ...
@within_memory
def optimal(mdp: ModelLike, entropy: float = 0.0) -> "Optimum | LQOptimum":
    """The best J, V, Q and policy when the state is visible. Under a horizon it varies by step.

    Args:
        mdp: A tabular or a linear-quadratic model, or anything that `load` takes.
        entropy: A bonus as in `solve`, for a tabular model. The best policy is then the softmax of
            Q / entropy. Without one it is deterministic.

    >>> corridor = tabpg.load("short-corridor")
    >>> tabpg.optimal(corridor).J
    -3.0
    >>> round(tabpg.optimal(corridor, entropy=0.5).J, 4)
    -2.9071
    """
    mdp, bonus = as_model(mdp), _bonus(entropy)
    if isinstance(mdp, MDP):
        from tabpg.exact.optimal.optimum import optimal_tabular
        from tabpg.exact.optimal.soft import optimal_soft

        return optimal_soft(mdp, bonus) if bonus else optimal_tabular(mdp)
    from tabpg.lq.solution import optimal_lq

    if bonus:
        raise TabpgError(
            "With an entropy bonus, the best policy of a linear-quadratic model has correlated "
            "noise that varies by step, which Gaussian can't hold. Its gain is that of optimal(lq)."
        )
    return optimal_lq(mdp)


@within_memory
def landscape(
    mdp: ModelLike, policy: AnyPolicy, thetas: ArrayLike, entropy: float = 0.0
) -> "Landscape":
    """J and its gradient at many parameters at once.

    Args:
        mdp: A tabular or a linear-quadratic model, or anything that `load` takes.
        policy: It gives the class of policy, with its features or network. Its theta is ignored.
        thetas: (..., *theta.shape), with any leading axes.
        entropy: A bonus as in `solve`.

    Returns:
        A result whose `J` has the leading axes of `thetas`, and whose `gradient` has them all.

    >>> surface = tabpg.landscape(tabpg.load("short-corridor"), None, [[0, 0], [0.35, 0]])
    >>> surface.J.round(3), surface.gradient.shape
    (array([-12.   , -11.657]), (2, 2))
    """
    from tabpg.exact.landscapes import Landscape, landscape_tabular

    mdp, bonus = as_model(mdp), _bonus(entropy)
    if isinstance(mdp, MDP):
        return landscape_tabular(bind(mdp, policy), thetas, bonus)
    from tabpg.lq.solution import landscape_lq

    J, gradient = landscape_lq(mdp, policy, thetas, bonus)
    return Landscape(mdp, floats(thetas, "thetas"), J, gradient, bonus)


def _bonus(entropy: float) -> float:
    if type(entropy) is float and entropy == 0:
        return 0.0
    weight = floats(entropy, "entropy")
    if weight.ndim or not 0 <= weight <= MAX_REWARD:
        raise TabpgError(f"entropy is {entropy!r}; it must be one number from 0 to {MAX_REWARD:g}.")
    return float(weight)
