"""An estimator is served by its class, whatever its name."""

import pickle

import pytest
from numpy.testing import assert_array_equal

import tabpg
from tabpg.estimators.base import Estimator

MDP = tabpg.garnet(3, actions=2, branching=2, gamma=0.9, horizon=2)
LQ = tabpg.load("lq-scalar", horizon=3)


@pytest.mark.parametrize(
    "parent", [tabpg.GAE, tabpg.RLOO, tabpg.Compatible, tabpg.SPSA, tabpg.WeakDerivative]
)
def test_a_subclass_is_served_like_its_parent(parent):
    child = type("Child", (parent,), {"name": "custom"})
    for verb, options in (tabpg.moments, {}), (tabpg.sample, {"n": 20}):
        own, known = (verb(MDP, None, kind(), **options).mean for kind in (child, parent))
        assert_array_equal(own, known)


@pytest.mark.parametrize("mdp", [MDP, LQ])
@pytest.mark.parametrize("verb", [tabpg.moments, tabpg.sample])
def test_an_estimator_of_no_family_is_refused(mdp, verb):
    class Unheard(Estimator):
        pass

    with pytest.raises(tabpg.EstimatorError, match=r"Unheard .*subclass tabpg\.LikelihoodRatio"):
        verb(mdp, None, Unheard())


@pytest.mark.parametrize("mdp", [MDP, LQ])
def test_moments_survive_pickling(mdp):
    found = tabpg.moments(mdp, None, "spsa")
    assert_array_equal(pickle.loads(pickle.dumps(found)).mean, found.mean)


@pytest.mark.parametrize(
    "verb",
    [
        lambda mdp: tabpg.solve(mdp).gradient,
        lambda mdp: tabpg.optimal(mdp).V,
        lambda mdp: tabpg.landscape(mdp, None, [[[0, 1]] * 3]).J,
        lambda mdp: tabpg.moments(mdp).mean,
        lambda mdp: tabpg.sample(mdp, n=9).mean,
        lambda mdp: tabpg.rollout(mdp, n=2).rewards,
        lambda mdp: tabpg.compare(mdp, None, "gae", n=9)[0].mean,
        lambda mdp: tabpg.train(mdp, updates=1, seeds=1).J,
        lambda mdp: tabpg.best_baseline(mdp),
        lambda mdp: tabpg.best_lambda(mdp).errors,
    ],
)
def test_a_name_or_a_path_stands_for_its_model(verb, tmp_path):
    tabpg.save(MDP, tmp_path / "model.toml")
    assert_array_equal(verb(tmp_path / "model.toml"), verb(MDP))
    assert_array_equal(verb("forest"), verb(tabpg.load("forest")))
    with pytest.raises(tabpg.ModelError, match="Did you mean 'forest'"):
        verb("forrest")
