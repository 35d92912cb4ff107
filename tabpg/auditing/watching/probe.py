"""The probe: every environment keeps its class, spaces and wrappers, and gets new dynamics.

Episodes are short and end in every way. Rewards are random and ignore the action. Each observation
is unique, so a row of a shuffled minibatch names its step.
"""

import builtins
import copy
import ctypes
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.recording import TIME_LIMIT, WIDE, Event, Recording, keys_of, sketches_of

_TERMINATES, _TERMINATES_AT_LIMIT = 0.12, 0.25
_SHORTEST, _USUAL_LIMIT = 3, 1000
_MASK = "action_mask"


class Progress(ctypes.Structure):
    """What forked workers share with the main process.

    `cuts` says that rollouts end in mid-episode, and `idles` that a reset takes up a step.
    """

    _fields_ = tuple((name, ctypes.c_int64) for name in ("states", "rollout", "cuts", "idles"))


class Lane:
    """The dynamics of one environment."""

    def __init__(
        self, probe: "EnvironmentProbe", env: Any, name: tuple[int, ...], info: dict[str, Any]
    ) -> None:
        self.probe, self.env, self.name, self.info = probe, env, name, info
        self.rng = np.random.default_rng([probe.seed, *name])
        self.t = self.steps = self.resets = 0
        self.rollout = self.ticks = self.period = 0
        self.ended = self.terminated = self.overrun = self.ignores_limit = False
        self.sizes = action_sizes(env.action_space)
        self.mask = np.ones(sum(self.sizes), bool)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        if self.probe.progress.idles and self.ended:
            self._tick()
        self.t, self.ended, self.terminated, self.resets = 0, False, False, self.resets + 1
        return self._observe()

    def step(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._tick()
        self.t, self.steps = self.t + 1, self.steps + 1
        self.overrun = self.terminated or self.t == self.probe.real_limit + 1
        self.ignores_limit |= self.t > self.probe.real_limit
        truncated, terminated = self.t >= TIME_LIMIT, bool(self.rng.random() < self._chance())
        self.ended, self.terminated = terminated or truncated, terminated
        # Within ±1, so that the usual clip of rewards changes nothing.
        size, sign = self.rng.uniform(0.1, 1), 1 if self.rng.random() < 0.5 else -1
        observation, info = self._observe()
        return observation, float(np.float32(sign * size)), terminated, truncated, info

    def _tick(self) -> None:
        if self.rollout != self.probe.progress.rollout:
            self.rollout, self.period, self.ticks = self.probe.progress.rollout, self.ticks, 0
        self.ticks += 1

    def _chance(self) -> float:
        """Of terminating. Long rollouts have few edges, so each kind of end is steered to one."""
        progress, left = self.probe.progress, self.period - self.ticks
        plan = (self.rollout + self.name[0]) % 3 if progress.cuts and self.period > 30 else None
        if self.t > TIME_LIMIT and not self.ignores_limit:
            return 0  # The program may count steps itself, up to the environment's real limit.
        if plan == 1 and 0 <= left < _SHORTEST:
            return float(left == 0)
        if plan == 2 and 0 <= left <= TIME_LIMIT + progress.idles:
            return float(left == TIME_LIMIT + progress.idles)
        if self.t >= TIME_LIMIT:
            return _TERMINATES_AT_LIMIT
        return _TERMINATES if self.t >= _SHORTEST else 0

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        if max(self.sizes, default=0) > 2:
            self.mask = np.concatenate([self._legal(size) for size in self.sizes])
        info = dict(self.info)
        if _MASK in info:
            info[_MASK] = self.mask.astype(np.asarray(info[_MASK]).dtype)
        space = self.env.observation_space
        if isinstance(space, spaces.Discrete):
            return int(space.start + self.probe.next_state() % space.n), info
        return self._draw(space), info

    def _legal(self, size: int) -> np.ndarray:
        """At least two actions are legal, or the step would have no gradient."""
        if size <= 2:
            return np.ones(size, bool)
        return self.rng.permutation(size) < self.rng.integers(2, size + 1)

    def _draw(self, space: spaces.Space[Any], name: str = "") -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part, key) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._draw(part) for part in space)
        if "mask" in name and space.shape == self.mask.shape:
            return self.mask.astype(space.dtype)
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            low = np.maximum(space.low, np.minimum(space.high, 1) - 2)
            high = np.minimum(space.high, low + 2)
            return (low + (high - low) * self.rng.random(space.shape)).astype(space.dtype)
        space = copy.copy(space)
        space.seed(int(self.rng.integers(2**31)))
        return space.sample()


class EnvironmentProbe:
    """Replaces the dynamics of every environment class, and adds their events to the recording.

    `named` is a class to replace although it is no gymnasium.Env. Forked workers pass their events
    through a file in `scratch`. `on_event` is called in the main process alone.
    """

    def __init__(
        self,
        patches: Patches,
        recording: Recording,
        scratch: Path,
        seed: int,
        on_event: Callable[[Event], None],
        named: str | None,
        widen: bool,
    ) -> None:
        self.patches, self.recording, self.seed, self.on_event = patches, recording, seed, on_event
        self._widens, self.real_limit = widen, _USUAL_LIMIT
        self._pid, self._lanes = os.getpid(), dict[int, Lane]()
        self.progress = multiprocessing.RawValue(Progress)
        self._lock = multiprocessing.get_context("fork").Lock()
        self._order = np.random.default_rng(seed).permutation(WIDE)
        self._local = threading.local()
        self._writer = patches.enter_context((scratch / "events").open("wb", buffering=0))
        self._reader = patches.enter_context((scratch / "events").open("rb"))
        self._replaced: set[type] = set()
        self._for_subclasses(gymnasium.Env, self.replace)
        self._for_subclasses(gymnasium.vector.VectorEnv, self._watch_vector)
        patches.on_import("stable_baselines3.common.vec_env.base_vec_env", self._watch_sb3)
        patches.wrap(gymnasium.wrappers.TimeLimit, "__init__", self._shorten)
        patches.wrap(gymnasium, "make_vec", _without_native_vectors)
        if named:
            self._replace_when_defined(named.rpartition(":")[2].rpartition(".")[2])

    def replace(self, kind: type) -> None:
        # Before Gymnasium 1.0, which many scripts still need, a vector environment was an Env.
        if kind in self._replaced or issubclass(kind, gymnasium.vector.VectorEnv):
            return
        self._replaced.add(kind)
        methods: dict[str, Function] = {"step": self._step, "reset": self._reset}
        if not issubclass(kind, gymnasium.Wrapper):
            methods |= {"__init__": self._init, "action_masks": self._masks}
        for name in methods:
            if hasattr(kind, name) and (name in vars(kind) or name in ("step", "reset")):
                self.patches.wrap(kind, name, methods[name])

    def drain(self) -> None:
        """Take in what the workers have recorded."""
        while os.getpid() == self._pid and self._reader.peek(1):
            self._add(pickle.load(self._reader))

    def _for_subclasses(self, base: type, change: Callable[[type], None]) -> None:
        def subclassed(kind: type, **keywords: Any) -> None:
            super(base, kind).__init_subclass__(**keywords)  # type: ignore[arg-type]
            change(kind)

        self.patches.set(base, "__init_subclass__", classmethod(subclassed))
        for kind in _descendants(base):
            change(kind)

    def _replace_when_defined(self, name: str) -> None:
        def build(original: Function, *arguments: Any, **keywords: Any) -> type:
            kind = original(*arguments, **keywords)
            if arguments[1] == name:
                self.replace(kind)
            return kind

        self.patches.wrap(builtins, "__build_class__", build)
        for kind in _descendants(object):
            if kind.__name__ == name and hasattr(kind, "step"):
                self.replace(kind)

    def _shorten(self, original: Function, wrapper: Any, env: Any, max_episode_steps: int) -> None:
        """A program may tell a time limit by comparing its own count with the environment's."""
        if max_episode_steps > TIME_LIMIT:
            self.real_limit = max_episode_steps
        original(wrapper, env, min(max_episode_steps, TIME_LIMIT))

    def _init(self, original: Function, env: Any, *arguments: Any, **keywords: Any) -> None:
        self._really(original, env, *arguments, **keywords)
        space = vars(env).get("observation_space")
        if self._widens and isinstance(space, spaces.Discrete) and space.n < WIDE:
            self.recording.signs.add("widened")
            env.observation_space = spaces.Discrete(WIDE, start=space.start)

    def _really(self, method: Function, *arguments: Any, **keywords: Any) -> Any:
        """Call an environment's own code, and whatever that calls, as it is."""
        before, self._local.real = getattr(self._local, "real", False), True
        try:
            return method(*arguments, **keywords)
        finally:
            self._local.real = before

    def _masks(self, original: Function, env: Any) -> Any:
        return self._lanes[id(env)].mask.copy() if id(env) in self._lanes else original(env)

    def _reset(self, original: Function, env: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self._local, "real", False):
            return original(env, *arguments, **keywords)
        if isinstance(env, gymnasium.Wrapper):
            result = self._inward(original, env, *arguments, **keywords)
        else:
            if id(env) not in self._lanes:  # One real reset fills in its attributes and its info.
                real = self._really(original, env, *arguments, **keywords)
                has_info = isinstance(real, tuple) and isinstance(real[-1], dict)
                worker = vars(multiprocessing.current_process())["_identity"]
                name = (*worker * (os.getpid() != self._pid), len(self._lanes))
                self._lanes[id(env)] = Lane(self, env, name, real[-1] if has_info else {})
            result = self._lanes[id(env)].reset()
        if lane := self._lane_if_outermost(env):
            self._record(Event(lane.name, *_describe(result[0])))
        return result

    def _step(self, original: Function, env: Any, action: Any, *more: Any, **keywords: Any) -> Any:
        if getattr(self._local, "real", False):
            return original(env, action, *more, **keywords)
        lane = self._lane_if_outermost(env)
        steps, resets = (lane.steps, lane.resets) if lane else (0, 0)
        taken = _flat(action)[0].astype(float) if lane else None
        if isinstance(env, gymnasium.Wrapper):
            result = self._inward(original, env, action, *more, **keywords)
        else:
            if id(env) not in self._lanes:
                env.reset()
            result = self._lanes[id(env)].step()
        if lane and lane.steps > steps:
            # A wrapper that resets at once hides the episode's last observation.
            keys, sketch = _describe(result[0])
            keys = keys if lane.resets == resets else []
            flags = bool(result[2]), bool(result[3]), lane.overrun
            self._record(Event(lane.name, keys, sketch, taken, float(result[1]), *flags))
        if lane and lane.resets > resets:
            self._record(Event(lane.name, *_describe(result[0])))
        return result

    def _inward(self, method: Function, *arguments: Any, **keywords: Any) -> Any:
        self._local.depth = getattr(self._local, "depth", 0) + 1
        try:
            return method(*arguments, **keywords)
        finally:
            self._local.depth -= 1

    def _lane_if_outermost(self, env: Any) -> Lane | None:
        if getattr(self._local, "depth", 0):
            return None
        lane = self._lanes.get(id(getattr(env, "unwrapped", env)))
        if lane and not self.recording.action_sizes:
            self.recording.action_sizes = action_sizes(env.action_space)
        return lane

    def next_state(self) -> int:
        with self._lock:
            self.progress.states += 1
            return int(self._order[self.progress.states % WIDE])

    def _record(self, event: Event) -> None:
        if os.getpid() == self._pid:
            self._add((event, self.recording.action_sizes))
        else:
            self._writer.write(pickle.dumps((event, self.recording.action_sizes)))

    def _add(self, message: tuple[Event, tuple[int, ...]]) -> None:
        event, recording = message[0], self.recording
        recording.action_sizes = recording.action_sizes or message[1]
        event.time = next(recording.clock)
        event.rollout, event.version = recording.rollout, recording.version
        recording.events.append(event)
        self.on_event(event)

    def _watch_vector(self, kind: type) -> None:
        if "step" in vars(kind):
            self.patches.wrap(kind, "step", self._vector_step)

    def _watch_sb3(self, module: ModuleType) -> None:
        self._watch_vector(module.VecEnv)

    def _vector_step(self, original: Function, *arguments: Any, **keywords: Any) -> Any:
        """Take the rewards as a vector wrapper gives them. The outermost has the last word."""
        mode = getattr(arguments[0], "autoreset_mode", None)
        self.progress.idles |= getattr(mode, "name", None) == "NEXT_STEP"
        self.drain()
        start = len(self.recording.events)
        result = original(*arguments, **keywords)
        self.drain()
        events, rewards = self.recording.events[start:], _flat(result[1])[0]
        lanes = sorted({event.lane for event in events})
        if len(lanes) == len(rewards):
            scaled = dict(zip(lanes, rewards.tolist(), strict=True))
            for event in events:
                event.reward = scaled[event.lane]
        return result


def action_sizes(space: Any) -> tuple[int, ...]:
    """The number of choices in each dimension of an action, which is 0 if it is continuous."""
    if hasattr(space, "nvec"):
        return tuple(np.ravel(space.nvec).tolist())
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return tuple(size for part in parts for size in action_sizes(part))
    if isinstance(space, spaces.MultiBinary):
        return (2,) * int(np.prod(space.shape))
    return (int(space.n),) if hasattr(space, "n") else (0,) * int(np.prod(space.shape))


def _descendants(base: type) -> list[type]:
    found: list[type] = type.__subclasses__(base)
    for kind in found:
        found += type.__subclasses__(kind)
    return list(dict.fromkeys(found))


def _flat(value: Any) -> tuple[np.ndarray, list[np.ndarray]]:
    """The numbers in an observation or an action, all together and part by part."""
    if isinstance(value, dict | tuple) and value:
        parts = [_flat(part)[0] for part in (value.values() if isinstance(value, dict) else value)]
        return np.concatenate(parts), parts
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return np.asarray(value).astype(np.float32).ravel(), []


def _describe(observation: Any) -> tuple[list[int], np.ndarray]:
    whole, parts = _flat(observation)
    unique = [whole, *(part for part in parts if (part % 1).any())]
    return [keys_of(part[None])[0] for part in unique], sketches_of(whole[None])[0]


def _without_native_vectors(
    original: Function, id: Any, num_envs: int = 1, vectorization_mode: Any = None, **more: Any
) -> Any:
    """An environment's own vector version has no single environment whose steps could be seen."""
    mode = getattr(vectorization_mode, "value", vectorization_mode)
    return original(id, num_envs, "async" if mode == "async" else "sync", **more)
