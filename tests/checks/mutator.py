"""Sound functions in several styles, and every single edit of each."""

import ast
import copy
import re
from dataclasses import dataclass

import numpy as np

import tabpg

GAMMA, LAM = 0.913, 0.637
TIMED = {"gamma": GAMMA, "lam": LAM}


@dataclass(frozen=True)
class Style:
    """`accepted` are edits of the source, as (old, new), that give another accepted formula."""

    source: str
    options: dict
    accepted: tuple = ()

    @property
    def is_loss(self):
        return "def fn(z, b)" in self.source


STYLES = {
    "gae loop": Style(
        """
def fn(b):
    delta = b.rewards + b.gamma * b.next_values * ~b.terminated - b.values
    running, out = 0, []
    for t in reversed(range(delta.shape[1])):
        running = delta[:, t] + b.gamma * b.lam * ~b.done[:, t] * running
        out.append(running)
    return xp.stack(out[::-1], 1)
""",
        {"expect": "gae", "layout": "packed", **TIMED},
    ),
    "rollout buffer": Style(
        """
def fn(b):
    running, out, steps = 0, [], len(b.values)
    for t in reversed(range(steps)):
        if t == steps - 1:
            alive, ahead = ~b.done[-1], b.last_values
        else:
            alive, ahead = ~b.episode_starts[t + 1], b.values[t + 1]
        delta = b.bootstrapped_rewards[t] + b.gamma * ahead * alive - b.values[t]
        running = delta + b.gamma * b.lam * alive * running
        out.append(running)
    return xp.stack(out[::-1], 0)
""",
        {"expect": "gae", "layout": "packed", "time_major": True, **TIMED},
    ),
    "lambda return": Style(
        """
def fn(b):
    later, out = b.next_values[-1], []
    for t in reversed(range(len(b.rewards))):
        mixed = (1 - b.lam) * b.next_values[t] + b.lam * later
        later = b.rewards[t] + b.gamma * ~b.terminated[t] * mixed
        out.append(later - b.values[t])
    return xp.stack(out[::-1], 0)
""",
        {"expect": "gae", "layout": "episode", **TIMED},
    ),
    "whitened gae": Style(
        """
def fn(b):
    delta = b.rewards + b.gamma * xp.where(b.terminated, 0, b.next_values) - b.values
    running, out = 0, []
    for t in reversed(range(delta.shape[1])):
        running = delta[:, t] + xp.where(b.done[:, t], 0, b.gamma * b.lam * running)
        out.append(running)
    a = xp.stack(out[::-1], 1)
    return (a - a.mean()) / (std(a) + 1e-8)
""",
        {"expect": "gae", "layout": "packed", **TIMED},
        (("a - a.mean()", "a"), ("/ (std(a) + 1e-8)", "")),
    ),
    "discounted cumsum": Style(
        """
def fn(b):
    discounts = b.gamma**b.t
    paid = discounts * b.rewards
    return (paid.sum(1)[:, None] - paid.cumsum(1) + paid) / discounts
""",
        {"expect": "returns", **TIMED},
        (("/ discounts", ""), ("b.rewards", "b.bootstrapped_rewards")),
    ),
    "rloo": Style(
        """
def fn(b):
    scores = b.rewards.sum(1).reshape(-1, 4)
    others = (scores.sum(1)[:, None] - scores) / 3
    return (scores - others).reshape(-1, 1) * b.mask
""",
        {"expect": "rloo", "group": 4},
    ),
    "grpo": Style(
        """
def fn(b):
    scores = b.rewards.sum(1).reshape(-1, 4)
    centred = scores - scores.mean(1)[:, None]
    spread = ((centred**2).sum(1) / 3) ** 0.5
    return (centred / (spread[:, None] + 1e-4)).reshape(-1, 1) * b.mask
""",
        {"expect": "grpo", "group": 4},
        tuple(("1e-4", epsilon) for epsilon in ("3e-5", "6e-5", "8e-5", "2e-4", "3e-4")),
    ),
    "ppo": Style(
        """
def fn(z, b):
    logs = log_softmax(z)
    ratio = xp.exp(taken(logs, b.actions) - b.old_logp)
    gain = xp.minimum(ratio * b.advantages, xp.clip(ratio, 0.8, 1.2) * b.advantages)
    entropy = -(xp.exp(logs) * logs).sum(-1)
    return -((gain + 0.05 * entropy) * b.mask).sum(1).mean()
""",
        {"expect": "ppo", "clip": 0.2, "entropy": 0.05, **TIMED},
    ),
    "ppo as costs": Style(
        """
def fn(z, b):
    ratio = xp.exp(taken(log_softmax(z), b.actions) - b.old_logp)
    plain = -b.advantages * ratio
    clipped = -b.advantages * xp.clip(ratio, 1 - 0.2, 1 + 0.28)
    return xp.maximum(plain, clipped).mean()
""",
        {"expect": "ppo", "clip": (0.2, 0.28), "layout": "packed", **TIMED},
    ),
    "rloo with kl": Style(
        """
def fn(z, b):
    logp = taken(log_softmax(z), b.actions)
    scores = b.rewards.sum(1).reshape(-1, 4)
    a = (scores - (scores.sum(1)[:, None] - scores) / 3).reshape(-1, 1)
    penalty = 0.5 * (logp - b.ref_logp) ** 2
    return ((0.1 * penalty - logp * a) * b.mask).sum(1).mean()
""",
        {"expect": "rloo", "group": 4, "kl": 0.1},
    ),
}

_ALIKE = [
    ("done", "terminated", "truncated", "episode_starts"),
    ("values", "next_values"),
    ("rewards", "bootstrapped_rewards"),
    ("gamma", "lam"),
    ("old_logp", "ref_logp"),
    ("minimum", "maximum"),
    ("sum", "mean"),
]
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}


def _replacements(node):
    """An index, a sign, a flag, a constant or an axis, and the harmless swap of two operands."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield ast.BinOp(node.left, _OPERATORS[type(node.op)](), node.right)
        yield from (node.left, node.right, ast.BinOp(node.right, node.op, node.left))
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield from (ast.Constant(node.value + 1), ast.Constant(node.value - 1))
    elif isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value > 1e-3:
        yield ast.Constant(round(node.value * 1.15, 6))
    elif isinstance(node, ast.Attribute):
        for other in (name for names in _ALIKE if node.attr in names for name in names):
            yield ast.Attribute(node.value, other, ast.Load())
    elif isinstance(node, ast.Name) and node.id == "t" and isinstance(node.ctx, ast.Load):
        yield ast.BinOp(node, ast.Sub(), ast.Constant(1))


def edits(style):
    """The source of each distinct mutant."""
    tree = ast.parse(style.source)
    sources = {ast.unparse(tree): None}
    for index, node in enumerate(ast.walk(tree)):
        for new in _replacements(node):
            changed = copy.deepcopy(tree)
            old = list(ast.walk(changed))[index]

            class Swap(ast.NodeTransformer):
                def visit(self, node, old=old, new=new):
                    return new if node is old else self.generic_visit(node)

            sources[ast.unparse(Swap().visit(changed))] = None
    # NumPy takes any negative size for -1, and a mean of integers. PyTorch raises on both.
    return [
        source for source in list(sources)[1:] if not re.search(r"\(-2,|return -?b.mask", source)
    ]


def compiled(source, backend="numpy"):
    if backend == "jax":
        import jax.numpy as xp
    elif backend == "torch":
        import torch as xp
    else:
        xp = np
    gather = xp.take_along_dim if backend == "torch" else xp.take_along_axis
    names = {
        "xp": xp,
        "std": lambda a: ((a - a.mean()) ** 2).mean() ** 0.5,
        "log_softmax": lambda z: z - xp.log(xp.exp(z).sum(-1))[..., None],
        "taken": lambda logs, actions: gather(logs, actions[..., None], -1)[..., 0],
    }
    exec(source, names)
    return names["fn"]


def check(style, source, backend="numpy", **more):
    verb = tabpg.check_loss if style.is_loss else tabpg.check_advantages
    return verb(compiled(source, backend), backend=backend, **style.options, **more)
