"""A policy from a file of parameters, and what a saved run records so that it can be rebuilt."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Floats
from tabpg.errors import PolicyError, suggest
from tabpg.formats.loading import ModelLike, as_model
from tabpg.formats.theta import ThetaFile
from tabpg.lq.policies import Deterministic, Gaussian
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.policies.base import Policy
from tabpg.policies.escort import Escort
from tabpg.policies.tabular import Direct, Gibbs, Kernel, Softmax
from tabpg.verbs.problems import problem_for

AnyPolicy = Policy | Gaussian | Deterministic
Content = Mapping[str, Any]

# The classes that are rebuilt from their fields, each of which is saved as policy_<field>.
CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Softmax, Direct, Escort, Gibbs, Kernel, Gaussian, Deterministic)
}
_SPARSE_KEYS = tuple(f"policy_features_{part}" for part in ("data", "indices", "indptr", "shape"))
_KEYS = (
    "policy_class",
    "objective",
    "gradient_norm",
    *_SPARSE_KEYS,
    *(f"policy_{field.name}" for kind in CLASSES.values() for field in dataclasses.fields(kind)),
)


def class_name(policy: AnyPolicy) -> str:
    """A user's class has its module too, so that it can't pass for one of `CLASSES`."""
    kind = type(policy)
    if kind.__module__.startswith("tabpg."):
        return kind.__name__
    return f"{kind.__module__}.{kind.__qualname__}"


def stored_fields(policy: AnyPolicy) -> dict[str, Any]:
    """The arrays from which the first policy of a run is rebuilt, if its class can be."""
    if class_name(policy) not in CLASSES:
        return {}
    names = [field.name for field in dataclasses.fields(CLASSES[class_name(policy)])]
    fields = {f"policy_{name}": getattr(policy, name) for name in names}
    if isinstance(matrix := fields.get("policy_features"), sp.csr_array):
        del fields["policy_features"]
        parts = matrix.data, matrix.indices, matrix.indptr, matrix.shape
        fields.update(zip(_SPARSE_KEYS, parts, strict=True))
    return fields


def load_policy(
    mdp: ModelLike, path: str | os.PathLike[str], policy: AnyPolicy | type | str | None = None
) -> AnyPolicy:
    """The policy in a file that `train` or NumPy wrote.

    Args:
        mdp: The model. Where both it and the file have names, rows and columns are matched by name.
        path: An .npz, .npy, .json or text file. "run.npz:3" picks run 3 of several.
        policy: Which policy the parameters are for: one like it, such as your `Network`, or a
            class that needs nothing but them, such as `Direct` or "direct". Without it, a run has
            the class that it recorded, and bare numbers are logits or weights on the model's
            features. A run of format 1 recorded none, and gets the class that gives its J.

    >>> mdp = tabpg.garnet(3, actions=2)
    >>> tabpg.train(mdp, tabpg.Direct(np.full((3, 2), 0.5)), updates=2, seeds=4).save("run.npz")
    >>> type(tabpg.load_policy(mdp, "run.npz:3")).__name__
    'Direct'
    """
    mdp, file = as_model(mdp), ThetaFile.read(path, _KEYS)
    recorded = str(file.content.get("policy_class", ""))
    if policy is not None:
        likes = _stated(mdp, policy)
        stated = type(likes[0]).__name__
        if recorded and recorded.rpartition(".")[2] != stated:
            raise PolicyError(f"{file.name} is a run of a {recorded}, not of a {stated}.")
        # A class alone says nothing of the options, which the run has recorded.
        if not (recorded in CLASSES and isinstance(policy, type | str)):
            return _filled(file, mdp, likes)
    if not file.is_training_run:
        default = problem_for(mdp, None).policy.source
        return _filled(file, mdp, [default, *_templates(mdp, "Softmax")])
    if recorded in ("Softmax", "Direct"):
        return _filled(file, mdp, _stated(mdp, recorded))
    if recorded in CLASSES and (rebuilt := _rebuilt(file, mdp, recorded)):
        return _filled(file, mdp, [rebuilt])
    return _recognised(file, mdp, recorded)


def _filled(file: ThetaFile, mdp: MDP | LQ, likes: list[AnyPolicy]) -> AnyPolicy:
    """Whichever of these policies has the shape of the file's parameters, with those."""
    by_shape = {like.theta.shape: like for like in reversed(likes)}
    is_table = getattr(likes[-1], "is_table", False)
    names = mdp.table_names if is_table and isinstance(mdp, MDP) else None
    shapes = dict.fromkeys(like.theta.shape for like in likes)
    theta = file.theta(*shapes, names=names)
    return by_shape[theta.shape].with_theta(theta)


def _recognised(file: ThetaFile, mdp: MDP | LQ, recorded: str) -> AnyPolicy:
    """The usual policy that gives the figures which the run recorded."""
    kinds = [kind for kind in CLASSES if recorded in ("", kind)]
    candidates = [likes for kind in kinds if (likes := _templates(mdp, kind))]
    # All of a file's runs have one class, so any that did not diverge will show it.
    finished = np.flatnonzero(np.isfinite(_last_records(file.content, "J")))
    if len(finished):
        one_run = dataclasses.replace(file, picked=int(finished[0]))
        for likes in candidates:
            if _reproduces(one_run, mdp, likes):
                return _filled(file, mdp, likes)
    if not recorded:  # Parameters that fit nothing are for another model, and this says so.
        _filled(file, mdp, [like for likes in candidates for like in likes])
    held = f"a {recorded}, which it does not hold" if recorded else "a policy that it does not name"
    raise PolicyError(
        f"{file.name} is a run of {held}, and no usual policy gives the J that it recorded. Say "
        "which it is, with load_policy(mdp, path, policy=the policy that you trained), or on the "
        "command line with --policy-class."
    )


def _stated(mdp: MDP | LQ, policy: AnyPolicy | type | str) -> list[AnyPolicy]:
    if not isinstance(policy, type | str):
        return [problem_for(mdp, policy).policy.source]
    name = policy.__name__ if isinstance(policy, type) else policy.capitalize()
    is_ours = isinstance(policy, str) or policy is CLASSES.get(name)
    if is_ours and (likes := _templates(mdp, name)):
        return likes
    usable = [kind.lower() for kind in CLASSES if _templates(mdp, kind)]
    raise PolicyError(
        f"A {name} for this model can't be made from its parameters alone. Give the policy that "
        f"you trained, or a class. {suggest(name, usable)}"
    )


def _templates(mdp: MDP | LQ, kind: str) -> list[AnyPolicy]:
    """A policy of each shape that a class has on this model, if it needs nothing but theta."""
    times = [(), (mdp.horizon,)] if mdp.horizon else [()]
    if isinstance(mdp, MDP):
        if kind == "Gibbs" and mdp.features is not None:
            return [Gibbs(mdp.features, np.zeros(mdp.features.shape[-1]))]
        if kind in ("Softmax", "Direct", "Escort"):
            return [CLASSES[kind](np.ones((*time, *mdp.offered.shape))) for time in times]
        return []
    gains = [np.zeros((*time, *mdp.B.T.shape)) for time in times]
    if kind == "Gaussian":
        stds = np.ones(()), np.ones(mdp.action_size)
        return [Gaussian(gain, std) for std in stds for gain in gains]
    return [Deterministic(gain) for gain in gains] if kind == "Deterministic" else []


def _rebuilt(file: ThetaFile, mdp: MDP | LQ, kind: str) -> AnyPolicy | None:
    """None if the file has no fields, or has features in another order than the model's."""
    content = file.content
    names = [field.name for field in dataclasses.fields(CLASSES[kind])]
    fields = {key: content[f"policy_{key}"] for key in names if f"policy_{key}" in content}
    if not fields:
        return None
    if kind in ("Gibbs", "Kernel") and isinstance(mdp, MDP):
        for key, wanted in mdp.table_names.items():
            if wanted and key in content and tuple(np.ravel(content[key])) != wanted:
                return None
    try:
        if _SPARSE_KEYS[0] in content:
            data, indices, indptr, shape = (content[key] for key in _SPARSE_KEYS)
            fields["features"] = sp.csr_array((data, indices, indptr), shape=tuple(shape))
            fields["features"].check_format(full_check=True)
        plain = {key: value if np.ndim(value) else value[()] for key, value in fields.items()}
        rebuilt: AnyPolicy = CLASSES[kind](**plain)
    except (KeyError, TypeError, ValueError) as cause:
        raise PolicyError(f"The {kind} in {file.name} is damaged: {cause} Save it again.") from None
    return rebuilt


def _last_records(content: Content, key: str) -> Floats:
    try:
        return np.array(content[key], float)[:, -1]
    except (KeyError, IndexError, TypeError, ValueError):
        return np.empty(0)


def _reproduces(file: ThetaFile, mdp: MDP | LQ, likes: list[AnyPolicy]) -> bool:
    """Whether the picked run then has its last J and gradient, under its own objective."""
    objective = str(file.content.get("objective", mdp.objective))
    changes: dict[str, Any] = {}
    if objective == "average reward":
        changes = {"average": True}
    elif parts := re.fullmatch(
        r"(?:horizon (\d{1,18})|\w+), gamma = (\d(\.\d+)?(e-\d+)?)", objective
    ):
        changes = {"horizon": parts[1] and int(parts[1]), "gamma": float(parts[2])}
    try:
        if objective != mdp.objective:
            mdp = mdp.replace(**changes)
        truth = problem_for(mdp, _filled(file, mdp, likes)).truth
        J = _last_records(file.content, "J")[file.picked]
        norm = _last_records(file.content, "gradient_norm")[file.picked]
    except (ValueError, IndexError):
        return False
    same_norm = np.isclose(np.linalg.norm(truth.gradient), norm, rtol=1e-6, atol=1e-9 * abs(J))
    return bool(same_norm and np.isclose(truth.J, J, rtol=1e-8, atol=0))
