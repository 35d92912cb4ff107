"""Networks as people write them, against autodiff through a dense solve."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabpg
from tabpg import limits
from tests import naive_exact as naive

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.peers

STATES = 20
MDP = naive.random_model(0, states=STATES, gamma=0.9)
P, R = naive.dense_model(MDP)
INPUTS = np.random.default_rng(0).normal(size=(STATES, 4)).astype(np.float32)


def perceptron(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3), *last)


def objective(logits, xp):
    weights = xp.exp(logits) * xp.asarray(MDP.offered.copy())
    pi = weights / weights.sum(1)[:, None]
    chain = xp.einsum("sa,saj->sj", pi, xp.asarray(P[..., :-1]))
    V = xp.linalg.solve(xp.asarray(np.eye(STATES)) - 0.9 * chain, (pi * xp.asarray(R)).sum(1))
    return xp.asarray(MDP.start.copy()) @ V


def assert_matches_autodiff(policy, module, logits=lambda module, inputs: module(inputs)):
    double = copy.deepcopy(module).double().eval()
    J = objective(logits(double, torch.tensor(INPUTS).double()), torch)
    J.backward()
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in double.parameters()]
    found = tabpg.solve(MDP, policy)
    assert_allclose(found.J, J.item(), rtol=1e-12)
    assert_allclose(found.gradient, torch.cat([part.ravel() for part in parts]), atol=1e-12)
    table = np.random.default_rng(1).normal(size=(1, *MDP.offered.shape)) * MDP.offered
    assert_allclose(table.ravel() @ found.policy.scores, found.policy.project(table), atol=1e-11)


def test_a_single_precision_module_in_training_mode_is_left_as_it_was():
    module = perceptron(nn.BatchNorm1d(3), nn.Dropout(0.5))
    before, draws = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        policy = tabpg.Network(module, torch.tensor(INPUTS))
        tabpg.solve(MDP, policy).hessian_product(policy.theta)
    assert_matches_autodiff(policy, module)
    assert module.training and torch.equal(draws, torch.get_rng_state())
    assert all(p.grad is None and p.dtype == torch.float32 for p in module.parameters())
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    J = tabpg.solve(MDP, policy).J
    nn.init.zeros_(module[0].weight)
    assert tabpg.solve(MDP, policy).J == J


def test_a_module_that_ends_in_a_softmax_is_not_given_a_second():
    assert_matches_autodiff(tabpg.Network(perceptron(nn.Softmax(-1)), INPUTS), perceptron())


class Habits(nn.Module):
    """A cast, a plain tensor, a critic that the actor never uses, a mask and a distribution."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.table = perceptron(), nn.Linear(4, 1), torch.tensor(INPUTS)

    def forward(self, states):
        seen = nn.functional.one_hot(states, STATES).float() @ self.table
        logits = self.actor(seen).to(torch.float32)
        logits = logits.masked_fill(~torch.tensor(MDP.offered)[states], -torch.inf)
        return torch.distributions.Categorical(logits=logits)


def test_common_habits():
    module = Habits()
    policy = tabpg.Network(module, np.arange(STATES))
    assert_matches_autodiff(policy, module, lambda module, inputs: module.actor(inputs))
    assert np.isfinite(tabpg.solve(MDP, policy).hessian).all()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "ignore:The .grad attribute")
def test_a_scripted_module():
    assert_matches_autodiff(tabpg.Network(torch.jit.script(perceptron()), INPUTS), perceptron())


def test_a_module_that_mixes_observations_gets_its_whole_jacobian():
    class Centred(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs - inputs.mean(0))

    module = Centred(*perceptron())
    assert_matches_autodiff(tabpg.Network(module, INPUTS), module)


def test_frozen_parameters_keep_their_place_and_their_values():
    module = perceptron()
    module[0].requires_grad_(False)
    policy = tabpg.Network(module, INPUTS)
    assert_matches_autodiff(policy, module)
    moved = policy.constrain(MDP, policy.theta[None] + 1, 0.0)[0]
    assert_array_equal(policy.unflatten(moved)["0.weight"], module[0].weight)
    assert policy.parameter_name(MDP, 26) == "2.weight[0, 1]"
    with pytest.raises(tabpg.PolicyError, match=r"0.weight\[0, 0\], which is frozen"):
        policy.with_theta(policy.theta + 1)


def test_the_gradient_needs_no_jacobian(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2000)
    solution = tabpg.solve(MDP, tabpg.Network(perceptron(), INPUTS))
    assert tabpg.sample(MDP, solution.policy, "reinforce", n=100, variance=False).mean.any()
    assert solution.fisher_product(solution.gradient).any()
    with pytest.raises(tabpg.TooLargeError, match="fewer parameters"):
        _ = solution.fisher


class Wrapped(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = perceptron(), finish

    def forward(self, inputs):
        return self.finish(self.body(inputs))


class Aliased(nn.Module):
    """It reaches its weight through a plain list, which a batch's parameters don't replace."""

    def __init__(self):
        super().__init__()
        self.body = perceptron()
        self.hidden = [self.body[2].bias]

    def forward(self, inputs):
        return self.body(inputs) * self.hidden[0]


def half_frozen():
    module = perceptron()
    module[0].requires_grad_(False)
    return module


@pytest.mark.parametrize(
    ("make", "inputs", "is_batched"),
    [
        (lambda: perceptron(nn.BatchNorm1d(3), nn.Softmax(-1)), INPUTS, True),
        (half_frozen, INPUTS, True),
        (Habits, np.arange(STATES), True),
        (lambda: Wrapped(lambda logits: logits if logits.sum() < 99 else -logits), INPUTS, False),
        (Aliased, INPUTS, False),
    ],
)
def test_many_thetas_get_what_each_gets_alone(make, inputs, is_batched):
    policy = tabpg.Network(make(), inputs)
    shifts = np.random.default_rng(3).normal(size=(70, policy.theta.size))
    thetas = policy.constrain(MDP, policy.theta + 0.3 * shifts, 0.0)
    found, solution = tabpg.landscape(MDP, policy, thetas), tabpg.solve(MDP, policy)
    assert (policy._batch_sizes["outputs"] > 1) == is_batched
    for index in (0, 63, 69):
        alone = tabpg.solve(MDP, policy.with_theta(thetas[index]))
        assert_allclose(found.J[index], alone.J, rtol=1e-12)
        assert_allclose(found.gradient[index], alone.gradient, atol=1e-12)
    direction = thetas[0] - policy.theta
    assert_allclose(solution.hessian @ direction, solution.hessian_product(direction), atol=1e-11)

    many = tabpg.train(MDP, policy, "reinforce", 3, seeds=70)
    assert_array_equal(
        tabpg.train(MDP, policy, "reinforce", 3, seeds=1, seed=66).theta[0], many.theta[66]
    )


@pytest.mark.parametrize(
    ("module", "inputs", "words"),
    [
        (perceptron(), INPUTS[:5], "a row of inputs for each observation"),
        (perceptron(), INPUTS[:, :3], "failed on the inputs"),
        (perceptron().requires_grad_(False), INPUTS, "requires_grad_"),
        (nn.LazyLinear(3), INPUTS, "run it once"),
        (Wrapped(lambda logits: (logits, logits.sum())), INPUTS, "returned a tuple"),
        (Wrapped(lambda logits: nn.functional.dropout(logits)), INPUTS, "must not be random"),
        (Wrapped(lambda logits: logits * logits.detach()), INPUTS, "stop gradients"),
        (np.zeros(3), INPUTS, "for JAX"),
    ],
)
def test_a_module_that_makes_no_policy_is_refused(module, inputs, words):
    with pytest.raises(tabpg.PolicyError, match=words):
        tabpg.solve(MDP, tabpg.Network(module, inputs))


def test_a_jax_function_in_a_single_precision_program():
    jax = pytest.importorskip("jax")
    jnp, rng = jax.numpy, np.random.default_rng(2)

    def function(parameters, inputs):
        return jnp.tanh(inputs @ parameters["in"]) @ parameters["out"]

    with jax.enable_x64(False):
        parameters = {"out": jnp.asarray(rng.normal(size=(5, 3))), "in": jnp.ones((4, 5)) / 3}
        policy = tabpg.Network(function, INPUTS, parameters)
        found = tabpg.solve(MDP, policy)
        squashed = tabpg.Network(lambda p, x: jax.nn.softmax(function(p, x)), INPUTS, parameters)
        assert_allclose(tabpg.solve(MDP, squashed).fisher, found.fisher, atol=1e-11)
        with pytest.raises(tabpg.PolicyError, match="single precision"):
            tabpg.Network(lambda p, x: function(p, x).astype("f4").astype("f8"), INPUTS, parameters)
        assert jnp.ones(1).dtype == np.float32
    with jax.enable_x64(True):
        wide = policy.unflatten(policy.theta)
        expected = jax.grad(lambda p: objective(function(p, INPUTS), jnp))(wide)
    for name, part in policy.unflatten(found.gradient).items():
        assert_allclose(part, expected[name], atol=1e-12)
