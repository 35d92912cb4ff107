"""Every value in every file of envs/, and the listing."""

import subprocess
import sys
import tomllib
from operator import attrgetter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.formats.catalogue import problem_files
from tabpg.policies.tabular import bind, default_policy

VALUES = {
    name: tomllib.loads(path.read_text("utf-8")).get("values", [])
    for name, path in problem_files().items()
}


def policy_of(model, given):
    if given == "default":
        return None
    if "gain" in given:
        return (tabpg.Gaussian if "std" in given else tabpg.Deterministic)(**given)
    if "theta" in given:
        return default_policy(model).with_theta(given["theta"])
    if "ascent" in given:
        policy = default_policy(model)
        for _ in range(given["ascent"]):
            step = given["rate"] * tabpg.solve(model, policy).gradient
            policy = policy.with_theta(policy.theta + step)
        return policy
    if "epsilon" in given:
        Q = tabpg.optimal(model).Q
        greedy = np.isclose(Q, Q.max(axis=1, keepdims=True), rtol=0, atol=1e-9)
        table = (1 - given["epsilon"]) * greedy / greedy.sum(axis=1, keepdims=True)
        return tabpg.Direct(table + given["epsilon"] / model.n_actions)
    table = np.array(given["probabilities"], float) * model.offered
    return tabpg.Direct(table / np.maximum(table.sum(axis=1, keepdims=True), 1e-300))


def stationary_quantities(model, policy, beta):
    """Greensmith, Bartlett and Baxter's formulas. J_beta counts the reward of the state entered."""
    bound, solution = bind(model, policy), tabpg.solve(model, policy)
    worth = tabpg.solve(model.replace(gamma=beta), policy).Q
    visits = solution.rho[:, None] * bound.by_state[0]
    scores = bound.scores.reshape(*visits.shape, -1)
    weight = visits * (scores**2).sum(axis=-1)
    bias = np.einsum("sa,sad->d", visits * worth, scores) - solution.gradient
    return {
        "best_baseline": (weight * worth).sum(axis=1) / weight.sum(axis=1),
        "best_constant_baseline": (weight * worth).sum() / weight.sum(),
        "gpomdp_relative_bias": np.linalg.norm(bias) / np.linalg.norm(solution.gradient),
    }


def computed(name, entry):
    model = tabpg.load(name, **entry.get("settings", {}))
    given, quantity = entry.get("policy", "default"), entry["quantity"]
    if "beta" in entry:
        return stationary_quantities(model, policy_of(model, given), entry["beta"])[quantity]
    if given == "optimal":
        result = tabpg.optimal(model)
    elif "estimator" in entry:
        result = tabpg.moments(model, policy_of(model, given), entry["estimator"])
    else:
        result = tabpg.solve(model, policy_of(model, given))
    value = np.asarray(attrgetter(quantity)(result))
    if quantity == "V" and model.horizon:
        value = value[0]
    if "at" in entry:
        at = entry["at"]
        value = value[model.state_names.index(at) if isinstance(at, str) else at]
    return np.linalg.norm(value) if entry.get("norm") else value


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        pytest.param(name, entry, id=f"{name}-{number}-{entry['quantity']}")
        for name, entries in VALUES.items()
        for number, entry in enumerate(entries)
    ],
)
def test_every_value_in_every_file(name, entry):
    expected, found = np.ravel(entry["value"]), np.ravel(computed(name, entry))
    assert found.shape == expected.shape
    if "tolerance" in entry:
        assert_allclose(found, expected, rtol=0, atol=entry["tolerance"])
    else:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12 * (abs(expected).max() or 1))


@pytest.mark.parametrize("problem", tabpg.problems(), ids=attrgetter("name"))
def test_a_problem_says_what_it_teaches_and_needs_no_repair(problem):
    assert problem.teaches.endswith(".")
    assert problem.source
    assert VALUES[problem.name]
    model = tabpg.load(problem.name)
    assert model.name == problem.name
    assert not [note for note in model.notes if "renormalised" in note or "default" in note]
    assert np.isfinite(tabpg.solve(model).J)


def test_the_listing_imports_no_numerical_library():
    code = (
        "import sys, tabpg; text = repr(tabpg.problems()); assert 'short-corridor' in text; "
        "assert not {'numpy', 'scipy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_the_listing_as_json():
    listed = tabpg.problems().to_dict()["problems"]
    assert [entry["name"] for entry in listed] == sorted(VALUES)
    assert set(listed[0]) == {"name", "teaches", "source"}


@pytest.mark.parametrize(
    ("name", "identifier"),
    [
        ("taxi", "Taxi-v4"),
        ("frozen-lake-8x8", "FrozenLake8x8-v1"),
        ("cliff-walking-slippery", "CliffWalkingSlippery-v1"),
    ],
)
def test_a_problem_from_gymnasium_has_the_same_gradient_under_any_policy(name, identifier):
    ours = tabpg.load(name, gamma=0.9)
    theirs = tabpg.load(f"gym:{identifier}", gamma=0.9, horizon=None)
    policy = tabpg.Softmax(np.random.default_rng(0).normal(size=ours.offered.shape))
    gradients = [tabpg.solve(model, policy).gradient for model in (ours, theirs)]
    assert_allclose(*gradients, atol=1e-9 * abs(gradients[1]).max())
