"""The models and policies on which a function is run, and the episodes that they give."""

import dataclasses
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from tabpg.arrays import Floats, Integers
from tabpg.checks.options import Options
from tabpg.checks.probes.truth import ProbeProblem
from tabpg.episodes.enumeration import Episodes, enumerate_episodes
from tabpg.errors import EstimatorError, ModelError, TooLargeError
from tabpg.estimators.custom import DEFAULT_LAM
from tabpg.estimators.options import require_ending, require_episodes, true_values, truncation_of
from tabpg.estimators.problem import TabularProblem
from tabpg.formats.catalogue import FOLDER
from tabpg.formats.loading import load
from tabpg.lazy import cached_property
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy
from tabpg.policies.tabular import bind

MAX_KINDS = 20_000
DEFAULT_CUT = 100
DEFAULT_SAMPLE = 40_000
_SAMPLED_CELLS = 4_000_000
LONG_CUT = 8  # Long enough for the usual n of an n-step return.
HOLE_STATE = "tool"
# No two probes share a discount or a λ, so that neither can pass for a scale, and none is a
# number that code would have of its own.
_GAMMAS = (0.87, 0.74, 0.83, 0.66, 0.78)
_LAMS = (0.61, 0.43, 0.71, 0.53, 0.57)


class Pool(NamedTuple):
    """Episodes with their probabilities and start states."""

    episodes: Episodes
    chances: Floats
    starts: Integers


def ripple(shape: tuple[int, ...], phase: float) -> Floats:
    """Fixed numbers within ±1, with no symmetry for a fault to hide in."""
    index = np.arange(1, np.prod(shape) + 1)
    return np.sin(phase + 2.3 * index + 0.37 * index**2).reshape(shape)


@dataclass(frozen=True, eq=False)
class Probe:
    """Episodes stop after `cut` steps. That is flagged as a truncation if `truncates`."""

    problem: TabularProblem
    lam: float
    cut: int | None = None
    truncates: bool = True
    holes: bool = False

    @property
    def mdp(self) -> MDP:
        return self.problem.mdp

    @property
    def policy(self) -> BoundPolicy:
        return self.problem.policy

    @property
    def has_time_limit(self) -> bool:
        """Whether episodes are cut before the objective's own end."""
        return self.truncates and self.cut not in (None, self.mdp.horizon)

    @cached_property
    def junk(self) -> float:
        """A value of about the critic's size that is right nowhere."""
        sizes = abs(true_values(self.problem)).max(), abs(self.mdp.outcomes.reward).mean()
        return 1.37 * float(max(sizes)) or 1.37

    @cached_property
    def exact_critic(self) -> Floats:
        return np.where(self.mdp.ends, -0.83 * self.junk, true_values(self.problem))

    @cached_property
    def wrong_critic(self) -> Floats:
        return self.exact_critic + 0.6 * self.junk * ripple((self.mdp.n_states,), 0.5)

    @cached_property
    def wrong_at_first(self) -> Floats:
        """A critic that is exact but at an episode's first step, where it is only a baseline."""
        later = self.exact_critic[1:] if len(self.exact_critic) > 1 else self.exact_critic
        return np.vstack([self.wrong_critic[:1], later])

    @cached_property
    def pool(self) -> Pool | None:
        """Every episode, or None if there are too many."""
        if len(self.mdp.outcomes.noise):
            return None
        try:
            return Pool(*enumerate_episodes(self.policy, self.cut, MAX_KINDS))
        except TooLargeError:
            return None

    def draw(self, count: int, group: int, seed: int, first: int = 0) -> tuple[Episodes, Integers]:
        """Episodes, and `count` random rows of indices into them. A row shares its start state."""
        if self.pool is None:
            from tabpg.sampling.stages.random import seed_key
            from tabpg.sampling.stages.walk import draw_episodes

            size = count * group
            episodes = draw_episodes(self._walker, seed_key(seed), first * group, size, group)
            return episodes, np.arange(size).reshape(count, group)
        episodes, chances, starts = self.pool
        rng = np.random.default_rng([seed, first])
        leaders = starts[rng.choice(len(chances), count, p=chances / chances.sum())]
        members = np.empty((count, group), np.intp)
        for start in np.unique(leaders):
            kinds, rows = np.flatnonzero(starts == start), leaders == start
            share = chances[kinds] / chances[kinds].sum()
            members[rows] = rng.choice(kinds, (rows.sum(), group), p=share)
        return episodes, members

    @cached_property
    def _walker(self) -> Any:
        from tabpg.sampling.stages.walk import make_walker

        return make_walker(self.policy, self.cut)

    @cached_property
    def nudged(self) -> "Probe":
        """The same with another policy, on which a true scale is the same and a bias is not."""
        source = self.policy.source
        change = ripple(source.theta.shape, 1.1)
        if source.theta_is_pi:
            table = source.theta * np.exp(change) * self.mdp.offered
            theta = table / np.maximum(table.sum(axis=-1, keepdims=True), 1e-300)
        else:
            features = self.policy.features
            reach = 1.0 if features is None else abs(features @ change.ravel()).max() or 1.0
            theta = source.theta + change / reach
        return dataclasses.replace(self, problem=TabularProblem(self.mdp, self.policy.at(theta)))


def rich_probes(options: Options) -> list[Probe]:
    """Probes with many kinds of episode, for functions that can be run on each one apart."""
    if options.mdp is not None:
        return [_own_probe(options)]
    cases: list[tuple[str, int | None]]
    if options.on_prompts:
        cases = [("prompts", 3), ("prompts", 3)]
    elif options.cuts:
        cases = [("ends", 4), ("ladder", None)]
        if options.level != "gradient":
            cases.append(("cycle", LONG_CUT if options.expect == "n-step" else 5))
    else:
        cases = [("ladder", None), ("ends", 3)]
    if options.holes:
        cases.append(("tool-calls", None))
    return _built(options, cases)


def small_probes(options: Options) -> list[Probe]:
    """Probes with few enough episodes for whole batches to be enumerated, the most useful first."""
    if options.mdp is not None:
        return [_own_probe(options)]
    cases: list[tuple[str, int | None]]
    if options.on_prompts:
        cases = [("prompts", 3), ("short-prompts", None), ("short-prompts", None)]
    else:
        cases = [("loop", 3), ("loop", 5), ("loop", 2), ("loop", 2)]
    if options.holes:
        cases.insert(0, ("tool-calls", None))
    return _built(options, cases)


def cycle_probe(options: Options) -> Probe:
    """One whose episodes may have any length."""
    return _probe(options, "cycle", None, 0)


def _built(options: Options, cases: list[tuple[str, int | None]]) -> list[Probe]:
    return [_probe(options, name, cut, index) for index, (name, cut) in enumerate(cases)]


def constants(options: Options, index: int) -> tuple[float, float]:
    """The γ and λ of the probe at this place in a list."""
    return unless_pinned(options, 1.0 if options.on_prompts else _GAMMAS[index], _LAMS[index])


def unless_pinned(options: Options, gamma: float, lam: float) -> tuple[float, float]:
    """This γ and λ, or the user's in place of either."""
    return (
        gamma if options.gamma is None else options.gamma,
        lam if options.lam is None else options.lam,
    )


def _probe(options: Options, name: str, cut: int | None, index: int) -> Probe:
    holes, (gamma, lam) = name == "tool-calls", constants(options, index)
    # Code may discount across a hole or skip it, and the two have the same mean only at γ = 1.
    if holes and options.expect == "unbiased" and options.gamma is None:
        gamma = 1.0
    return _kept(name, index, gamma, lam, cut, options.cuts, options.truncation)


@lru_cache(maxsize=64)
def _kept(
    name: str, index: int, gamma: float, lam: float, cut: int | None, limited: bool, truncates: bool
) -> Probe:
    """Episodes stop at a time limit if `limited`, and otherwise at a horizon."""
    mdp = _model(name).replace(gamma=gamma, horizon=None if limited else cut)
    problem = ProbeProblem.of(mdp, 0.6 * ripple(mdp.offered.shape, 1.9 * index))
    return Probe(problem, lam, cut, truncates, name == "tool-calls")


@cache
def _model(name: str) -> MDP:
    return cast(MDP, load(FOLDER / "probes" / f"{name}.toml"))


def _own_probe(options: Options) -> Probe:
    mdp = load(options.mdp)
    if not isinstance(mdp, MDP):
        raise ModelError(
            f"A check needs a tabular model, and this is a {type(mdp).__name__}. For continuous "
            "actions, drop mdp and give check_loss a distribution."
        )
    if options.gamma is not None:
        mdp = mdp.replace(gamma=options.gamma)
    require_episodes(mdp, "A function under check")
    if mdp.ends[mdp.start > 0].any():
        if not mdp.live_start.any():
            raise EstimatorError("Every episode is over before its first step. Set another start.")
        mdp = mdp.replace(start=mdp.live_start / mdp.live_start.sum())
    lam = DEFAULT_LAM if options.lam is None else options.lam
    cut = truncation_of(mdp.horizon, options.max_steps)
    probe = Probe(TabularProblem(mdp, bind(mdp, options.policy)), lam, cut, options.truncation)
    if cut is None and not options.cuts:
        require_ending(probe.policy, "A check without truncation")
    elif cut is None and probe.pool is None:
        return dataclasses.replace(probe, cut=DEFAULT_CUT)
    return probe


def sample_size(options: Options, width: int) -> int:
    """How many episodes a sampled check draws. By default there are fewer if they are long."""
    return options.n or max(min(DEFAULT_SAMPLE, _SAMPLED_CELLS // width), 1000)


def common_width(probes: list[Probe], options: Options) -> int:
    """The longest episode of a check that starts from these probes."""
    later = small_probes(options) if options.mdp is None else [probes[0].nudged]
    return max(_longest_episode(probe, options) for probe in [*probes, *later])


def _longest_episode(probe: Probe, options: Options) -> int:
    """The longest that a check can meet, of all the episodes or of those that it would draw."""
    if probe.pool is not None:
        return int(np.diff(probe.pool.episodes.offsets).max())
    group, longest, first = options.group or 1, 1, 0
    while first * group < sample_size(options, longest) + 2 * (options.batch or 100):
        count = max(1000 // group, 1)
        episodes, _ = probe.draw(count, group, options.seed, first)
        longest, first = max(longest, int(np.diff(episodes.offsets).max())), first + count
        if longest == probe.cut:
            break
    return longest
