"""The options that several estimators share: checked when declared, and resolved on a model."""

import dataclasses
import math
from typing import Any

import numpy as np

from tabpg.arrays import Floats, amount, finite_or_zero, flag, floats, fraction, frozen, whole
from tabpg.errors import EstimatorError, NeverEndsError, PolicyError, suggest
from tabpg.estimators.problem import TabularProblem
from tabpg.exact.chain import induced_chain
from tabpg.models.immutable import once_per_model
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import MAX_REWARD, Columns
from tabpg.policies.base import Policy
from tabpg.policies.bound import BoundPolicy
from tabpg.policies.tabular import Softmax, bind

TUNED_BASELINES = ("weighted", "optimal", "constant", "per-parameter")
NEGLIGIBLE_DISCOUNT = 1e-10
MAX_EPOCHS = 1000
Table = str | float | Floats | None
Behaviour = Policy | str | None


def stored_form(option: str, value: Any) -> Any:
    """A shared option's value, checked. An option of any other name is left as it is."""
    match option:
        case "baseline":
            return table_option(value, option, ("none", "value", *TUNED_BASELINES), "none")
        case "critic":
            return table_option(value, option, ("exact", "learned"), "exact")
        case "max_steps" | "steps":
            return None if value is None else whole(value, option, error=EstimatorError)
        case "discount_states":
            return flag(value, option, EstimatorError)
        case "lam" | "beta":
            return fraction(value, option, EstimatorError)
        case "stop" if value is not None and str(value) != "geometric":
            raise EstimatorError(f"stop is {value!r}; it must be geometric, or be left out.")
        case "behaviour":
            return behaviour_option(value)
    return value


def table_option(value: Any, what: str, words: tuple[str, ...], default: str) -> Table:
    """One of `words`, a number or an array. The word `default` becomes None."""
    if value is None or isinstance(value, str):
        if value is not None and value not in words:
            raise EstimatorError(
                f"There is no {what} {value!r}. {suggest(value, words)} It may also be a number "
                "or an array."
            )
        return None if value == default else value
    if isinstance(value, bool):
        raise EstimatorError(f"{what} is {value}. Use a number, an array or {' or '.join(words)}.")
    table = floats(value, what, EstimatorError)
    if table.size and abs(table).max() > MAX_REWARD:
        raise EstimatorError(f"{what} must lie within ±{MAX_REWARD:g}. Scale it down.")
    return table if table.ndim else float(table)


def state_table(mdp: MDP, table: float | Floats, what: str) -> Floats:
    """(time_steps, S), from a number, or a value per state or observation, and perhaps per step."""
    array = np.asarray(table)
    if array.ndim == 0:
        array = np.full(mdp.n_states, array)
    elif array.shape[-1] == mdp.n_observations != mdp.n_states:
        array = array[..., mdp.observation]
    shapes: list[tuple[int, ...]] = [(mdp.n_states,)]
    if mdp.horizon:
        shapes.append((mdp.horizon, mdp.n_states))
    if array.shape not in shapes:
        by_action = what == "baseline" and np.shape(table)[-2:] == mdp.available.shape
        reason = " One that depends on the action would bias the estimate." if by_action else ""
        raise EstimatorError(
            f"{what} has shape {np.shape(table)}; this model needs a number or "
            f"{' or '.join(map(str, shapes))}.{reason}"
        )
    return frozen(array.reshape(-1, mdp.n_states))


def true_values(problem: TabularProblem) -> Floats:
    """(time_steps, S). A state that has no value is one that no episode visits."""
    values = problem.truth.V.reshape(-1, problem.mdp.n_states)
    return frozen(finite_or_zero(values))


def critic_values(problem: TabularProblem, critic: Table) -> Floats:
    """(time_steps, S): the critic that was given, or else the true values."""
    if critic is None:
        return true_values(problem)
    if isinstance(critic, str):
        raise EstimatorError(
            f"critic={critic} changes as a run goes on, so it is for train(). Here, give a table "
            "of values, or leave it out for the exact critic."
        )
    return state_table(problem.mdp, critic, "critic")


def q_table(mdp: MDP, critic: Table) -> Floats | None:
    """(time_steps, S, A) if the critic is a table of Q, and None if it gives state values."""
    shape = mdp.available.shape
    if not isinstance(critic, np.ndarray) or critic.ndim < 2:
        return None
    # Values by step and state could not always be told from a Q table.
    if critic.shape not in (shape, (mdp.horizon, *shape)):
        raise EstimatorError(
            f"critic has shape {critic.shape}. Give Q as {shape}, with a leading axis of steps "
            "if it varies under a horizon, or one value for each state."
        )
    return frozen(critic.reshape(-1, *shape))


def stopped_geometrically(policy: BoundPolicy) -> BoundPolicy:
    """The policy on a model with no discount, which ends with chance 1 − γ after each step."""
    return dataclasses.replace(policy, mdp=_stopped_model(policy.mdp))


@once_per_model
def _stopped_model(mdp: MDP) -> MDP:
    rows = mdp.columns
    count = len(rows.state)
    twice: dict[str, Any] = {
        key: np.tile(np.broadcast_to(getattr(rows, key), count), 2)
        for key in ("state", "action", "next_state", "reward", "noise")
    }
    columns = Columns(
        probability=np.outer([mdp.gamma, 1 - mdp.gamma], rows.probability).ravel(),
        terminated=np.concatenate([rows.terminated, np.ones(count, bool)]),
        **twice,
    )
    return MDP.from_columns(columns, mdp.n_states, mdp.n_actions, **mdp.options).replace(gamma=1)


def behaviour_option(value: Any) -> Behaviour:
    if not isinstance(value, Policy | None) and str(value) != "uniform":
        given = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
        raise EstimatorError(
            f"behaviour is {given}; it must be a policy or 'uniform'. For a table of "
            "probabilities, use tabpg.Direct(table)."
        )
    return value


def behaviour_policy(policy: BoundPolicy, behaviour: Behaviour) -> BoundPolicy | None:
    """The policy that draws the actions, or None if `policy` itself does."""
    if behaviour is None:
        return None
    mdp = policy.mdp
    if isinstance(behaviour, str):
        return bind(mdp, Softmax(np.zeros(policy.probabilities.shape[1:])))
    try:
        return bind(mdp, behaviour)
    except PolicyError as cause:
        raise PolicyError(f"The behaviour does not suit this model: {cause}") from None


def require_coverage(policy: BoundPolicy, drawn: BoundPolicy) -> None:
    """For importance weights to correct a behaviour, it must take all that `policy` takes."""
    mdp = policy.mdp
    missed = (policy.by_state > 0) & (drawn.by_state == 0)
    if missed.any():
        _, state, action = np.argwhere(missed)[0]
        raise EstimatorError(
            f"The behaviour never takes action {mdp.action_name(action)!r} in state "
            f"{mdp.quote_state(state)}, which the policy does, so no weight can correct for it. "
            "Give that action a positive probability."
        )


def surrogate_options(epochs: Any, clip: Any, kl: Any) -> dict[str, float]:
    """How `train` climbs a clipped surrogate of each batch."""
    epochs = whole(epochs, "epochs", error=EstimatorError)
    if epochs > MAX_EPOCHS:
        raise EstimatorError(f"epochs is {epochs:,}; the limit is {MAX_EPOCHS:,}. Lower it.")
    clip, kl = amount(clip, "clip", EstimatorError), amount(kl, "kl", EstimatorError)
    return {"epochs": epochs, "clip": clip, "kl": kl}


def truncation_of(horizon: int | None, max_steps: int | None) -> int | None:
    """The step at which an episode is cut, if any."""
    return min(filter(None, (horizon, max_steps)), default=None)


def sampled_steps(truncation: int | None, discount: float) -> int | None:
    """Where a sampled episode is cut: at `truncation`, or else once discountᵗ is negligible."""
    if truncation is not None or discount == 1:
        return truncation
    return 1 + math.floor(math.log(NEGLIGIBLE_DISCOUNT, discount)) if discount else 1


def require_episodes(mdp: Any, spec: str) -> None:
    """Refuse an estimator of returns under the average-reward objective."""
    if getattr(mdp, "average", False):
        raise EstimatorError(
            f"{spec} estimates the gradient of a return, but the objective is average reward. "
            "Use gpomdp, or set gamma or a horizon."
        )


def require_ending(policy: BoundPolicy, spec: str) -> None:
    """Refuse an estimator that runs to termination where termination is not certain."""
    mdp = policy.mdp
    chain = induced_chain(mdp, policy.by_state[0])
    if (stuck := chain.may_not_end & (mdp.start > 0)).any():
        raise NeverEndsError(
            f"{spec} runs each episode to its end, but one from state "
            f"{mdp.quote_state(int(stuck.argmax()))} may never end. Set a horizon or max_steps."
        )
