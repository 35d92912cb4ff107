"""The hooks on a trainer's forward passes, its draws and its calls of the reward."""

import inspect
import re
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers

from tabpg.auditing.language import tree
from tabpg.auditing.language.recording import Answer, Draw, Pass, Transcript
from tabpg.auditing.language.task import END_TOKEN, Model, TaskSource, backbone_of, hidden_states
from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.running import Enough
from tabpg.auditing.tensors import numbers
from tabpg.checks.diagnosis.findings import Finding
from tabpg.errors import TabpgError

HALF = (torch.float16, torch.bfloat16)
_PROMPT_IDS, _WORD_IDS = tree.encode("ΨΩ"), tree.encode(tree.WORDS)
_AROUND_LIVE = (tree.LIVE.start, tree.VOCABULARY - tree.LIVE.stop)
_MAX_ANSWERS = 8_000


class Hooks:
    """They watch every model of the probe's class, whether it is a copy, reloaded or wrapped.

    `backward()` numbers the backward pass that is running, and `before_first(backbone)` is called
    once. Whoever takes the optimiser's steps keeps `version` and `era` up to date.
    """

    def __init__(
        self,
        patches: Patches,
        probe: TaskSource,
        recording: Transcript,
        generator: torch.Generator,
        backward: Callable[[], int | None],
        before_first: Callable[[Model], None],
    ) -> None:
        self.version, self.era = len(recording.tables), recording.updates
        self.heads: dict[Model, Model] = {}
        self.first: Model = None
        self._probe, self._recording, self._generator = probe, recording, generator
        self._backward, self._before_first = backward, before_first
        self._last: Pass | None = None
        self._top_k: int | None = None
        self._call = recording.answers[-1].call + 1 if recording.answers else 0
        self._rewarded: list[list[tuple[str, str]]] = []  # since it last sampled
        self._sampled_at: tuple[int, int] | None = None  # the era and the version
        self._is_drawing = False
        self._paused = False
        self._head = probe.model.get_output_embeddings().weight.detach() * probe.logit_scale
        # The rows of tokens that are never drawn are all parallel to the padding's.
        self._inverse = np.linalg.pinv(numbers(self._head[: tree.LIVE.stop]))
        self._signature = inspect.signature(type(backbone_of(probe.model)).forward)
        patches.wrap(type(probe.model), "forward", self._model_forward)
        patches.wrap(type(backbone_of(probe.model)), "forward", self._backbone_forward)
        patches.wrap(torch, "multinomial", self._draw)
        patches.wrap(torch.Tensor, "multinomial", self._draw)
        patches.wrap(transformers.TopKLogitsWarper, "__call__", self._note_top_k)

    def clean_logits(self, backbone: Model) -> torch.Tensor:
        """(nodes, vocabulary), from a pass that is not recorded."""
        self._paused = True
        hidden = hidden_states(backbone)
        self._paused = False
        if backbone not in self.heads:
            return hidden.float() @ self._head.T
        head = self.heads[backbone]
        logits = head(hidden.to(next(head.parameters()).dtype))
        return logits.float() * self._probe.logit_scale

    def reward(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        """A reward for each completion. Prompts and completions are strings or conversations."""
        if isinstance(prompts, str) or len(prompts) != len(completions):
            raise TabpgError("task.reward takes a list of prompts, with one for each completion.")
        pairs = [self._read(*pair) for pair in zip(prompts, completions, strict=True)]
        answers = self._recording.answers
        era, version = self._sampled_at or (self.era, self.version)
        if self._sampled_at is None:
            self._rewarded.clear()
        # It may be asked again, for a log or in each epoch.
        is_known = era < self.era and set(pairs) <= set(chain(*self._rewarded))
        if not is_known and (len(pairs) == 1 or pairs not in self._rewarded):
            self._call += not self._rewarded
            self._rewarded.append(pairs)
            answers += [Answer(*pair, self._call - 1, era, version) for pair in pairs]
        self._is_drawing = False
        if len(answers) > _MAX_ANSWERS:
            raise Enough
        return [self._probe.rewards[pair] for pair in pairs]

    def _read(self, prompt: Any, completion: Any) -> tuple[str, str]:
        letters = re.sub("[^ΨΩ]", "", str(prompt))
        text = re.split("[ΨΩ]+(?:<pad>|<end>)*(?=[^ΨΩ]*$)", str(completion))[-1]
        words = re.sub(f"[^{tree.WORDS}]", "", text.partition(END_TOKEN)[0])
        if text != str(completion):
            advice = "Decode only the tokens that follow the padded prompt."
            message = f"The reward is given completions with some of the prompt in them. {advice}"
            self._recording.findings.append(Finding("prompt-in-completion", message))
        if (letters, words) not in self._probe.rewards:
            self._recording.unseen.append(
                f"The reward was given the prompt {prompt!r} and the completion {completion!r}. "
                "Use task.prompts whole, and sample at most task.max_length tokens."
            )
            raise Enough
        return letters, words

    def _model_forward(self, original: Function, model: Model, *rest: Any, **more: Any) -> Any:
        self.heads[backbone_of(model)] = model.get_output_embeddings()
        output = original(model, *rest, **more)
        parts = output.values() if isinstance(output, dict) else output
        logits = next((part for part in parts if getattr(part, "ndim", 0) == 3), None)
        if self._last is not None and logits is not None:
            kept = more.get("logits_to_keep")
            if not isinstance(kept, torch.Tensor):
                start = self._last.ids.shape[1] - logits.shape[1]
                self._last.logits[:, start:] = numbers(logits)
                self._tap(self._last, logits, start, is_direct=True)
        return output

    def _backbone_forward(
        self, original: Function, backbone: Model, *rest: Any, **more: Any
    ) -> Any:
        if self._paused:
            return original(backbone, *rest, **more)
        if self.first is None:
            self.first = backbone
            self._before_first(backbone)
        given = self._signature.bind(backbone, *rest, **more).arguments
        cache, state = given.get("past_key_values", given.get("cache")), torch.get_rng_state()
        past = int(getattr(cache, "get_seq_length", int)())
        output = original(backbone, *rest, **more)
        self._is_drawing = True
        previous, self._last, hidden = self._last, None, output[0]
        if given.get("input_ids") is None:
            return output
        ids = given["input_ids"].cpu().numpy().copy()
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        positions = past + torch.arange(ids.shape[1]) if positions is None else positions
        part = Pass(
            backbone,
            self.version,
            self.era,
            torch.is_grad_enabled(),
            ids,
            mask=numbers(mask) > 0 if getattr(mask, "ndim", 0) == 2 else None,
            positions=np.broadcast_to(numbers(positions).astype(int), (4, *ids.shape))[0],
            logits=numbers(hidden) @ numbers(self._head).T,
            is_random=not torch.equal(state, torch.get_rng_state()),
            began_bare=bool(np.isin(ids[:, -1], _PROMPT_IDS).any())
            and not np.isin(ids, _WORD_IDS).any(),
        )
        if part.began_bare:
            self._sampled_at = self.era, self.version
            self._rewarded.clear()
        self._last = whole = self._joined(previous, part, past)
        if whole is not None:
            if whole.mask is not None and whole.mask.shape != whole.ids.shape:
                whole.mask = None
            self._tap(whole, hidden, whole.ids.shape[1] - ids.shape[1], is_direct=False)
        return output

    def _joined(self, previous: Pass | None, part: Pass, past: int) -> Pass | None:
        """The pass that `part` belongs to: a new one, or one that a sampling loop continues."""
        if not np.isin(part.ids, _PROMPT_IDS).any():
            if previous is None or len(part.ids) % len(previous.ids):
                return None
            width, part.began_bare = past or previous.ids.shape[1], previous.began_bare
            for name in ("ids", "positions", "logits"):
                copies = len(part.ids) // len(previous.ids)
                before = getattr(previous, name)[:, :width].repeat(copies, axis=0)
                setattr(part, name, np.concatenate([before, getattr(part, name)], axis=1))
        elif previous is not None and not (previous.began_bare and previous.is_graded):
            previous = None
        if previous is None or not _extends(previous, part):
            self._recording.passes.append(part)
            return part
        for name in ("ids", "mask", "positions", "logits"):
            setattr(previous, name, getattr(part, name))
        return previous

    def _tap(self, source: Pass, tensor: torch.Tensor, start: int, is_direct: bool) -> None:
        self._recording.is_half |= tensor.dtype in HALF
        if tensor.requires_grad:
            tensor.register_hook(partial(self._add_gradient, source, start, is_direct))

    def _add_gradient(
        self, source: Pass, start: int, is_direct: bool, gradient: torch.Tensor | None
    ) -> None:
        if (backward := self._backward()) is None or gradient is None:
            return
        found = numbers(gradient)
        if not is_direct:  # A fused loss has no logits, but the head's matrix can be inverted.
            solved = found @ self._inverse
            left = found - solved @ numbers(self._head[: tree.LIVE.stop])
            if np.linalg.norm(left) > 0.1 * np.linalg.norm(found):
                return  # It came through some other head, such as a critic's.
            found = np.zeros((*solved.shape[:2], tree.VOCABULARY))
            found[..., : tree.LIVE.stop] = solved
        source.gradients.append((start, is_direct, found))
        source.backward = backward

    def _note_top_k(self, original: Function, warper: Any, *rest: Any, **more: Any) -> Any:
        self._top_k = warper.top_k
        return original(warper, *rest, **more)

    def _draw(self, original: Function, input: torch.Tensor, *rest: Any, **more: Any) -> Any:
        """Draws use the audit's own generator, so that a program with a fixed seed varies."""
        if self._last is None or not self._is_drawing or input.shape[-1] > tree.VOCABULARY:
            return original(input, *rest, **more)
        seen, smallest = numbers(input).reshape(-1, input.shape[-1]), torch.finfo(input.dtype).tiny
        self._recording.draws.append(
            Draw(copy(self._last), seen, smallest, self._call, self._top_k)
        )
        self._recording.is_half |= input.dtype in HALF
        self._top_k = None
        is_in_order = input.shape[-1] == tree.VOCABULARY and (np.diff(seen, axis=1) > 0).any()
        if is_in_order and seen[:, tree.LIVE].any(axis=1).all():  # Keep to the tree's tokens.
            input = torch.nn.functional.pad(input[..., tree.LIVE], _AROUND_LIVE)
        return original(input, *rest, **more | {"generator": self._generator})


def _extends(previous: Pass, part: Pass) -> bool:
    same = (previous.backbone, previous.version, previous.is_graded, previous.backward)
    return same == (part.backbone, part.version, part.is_graded, -1) and np.array_equal(
        previous.ids, part.ids[:, :-1]
    )
