"""The recipe in docs/variance.md, against automatic differentiation of every episode."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tests import naive

PAGE = Path(__file__).parents[2] / "docs" / "variance.md"


def run_recipe(library):
    """The page's own names, after its network blocks have run on a model small enough to list."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {"np": np, "tabpg": tabpg, "mdp": naive.tiny_model(states=20, actions=3, horizon=2)}
    for marker in ("def linearised", f"import {library}"):
        exec(next(block for block in blocks if marker in block), names)
    return names


def assert_exact(mdp, policy, logits, differentiate):
    """`differentiate` gives the flat gradients of Σ table · log π for a stack of tables."""
    chances, paths = zip(*naive.episodes(mdp, tabpg.Softmax(logits), 2), strict=True)
    tables = np.zeros((len(paths), *logits.shape))
    for table, path in zip(tables, paths, strict=True):
        for step in path:
            table[step.state, step.action] += sum(mdp.gamma**u.t * u.reward for u in path[step.t :])
    rows = np.asarray(differentiate(tables))
    mean = chances @ rows
    variance = chances @ (rows - mean) ** 2
    found = tabpg.moments(mdp, policy)
    assert_allclose(tabpg.solve(mdp, policy).gradient[:-1], mean, atol=1e-12)
    assert_allclose(found.variance[:-1], variance, rtol=1e-10)
    assert found.total_variance == pytest.approx(variance.sum(), rel=1e-10)


@pytest.mark.peers
def test_the_pytorch_recipe_is_exact():
    import torch

    names = run_recipe("torch")
    network = names["network"]
    logits = network(torch.tensor(names["inputs"]))

    def differentiate(tables):
        parts = torch.autograd.grad(
            logits.log_softmax(1), network.parameters(), torch.tensor(tables), is_grads_batched=True
        )
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    assert_exact(names["mdp"], names["torch_policy"], logits.detach().numpy(), differentiate)


@pytest.mark.peers
def test_the_jax_recipe_is_exact():
    import jax

    before = jax.config.jax_enable_x64
    try:
        names = run_recipe("jax")
        logits_of, flat = names["jax_logits"], names["flat"]
        slope = jax.grad(lambda flat, table: (table * jax.nn.log_softmax(logits_of(flat))).sum())
        differentiate = jax.vmap(lambda table: slope(flat, table))
        assert_exact(names["mdp"], names["jax_policy"], np.array(logits_of(flat)), differentiate)
    finally:
        jax.config.update("jax_enable_x64", before)
