"""Hand-written trainers: sound ones pass, and each fault is found and explained."""

import dataclasses
import json
import os
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tabpg
from tests.commands import run

pytestmark = pytest.mark.peers
HERE = Path(__file__).parent
BLIND = runpy.run_path(str(HERE / "blind" / "faults.py"))
# CI runs every edit of the quicker script and a third of the other's. This variable asks for all.
EVERYTHING = bool(os.environ.get("TABPG_EXHAUSTIVE"))


def some(edits):
    chosen = [e for i, e in enumerate(edits) if EVERYTHING or e.script == "rloo.py" or i % 3 == 0]
    return pytest.mark.parametrize("edit", chosen, ids=lambda edit: edit.name)


def trainer(source):
    names = {"__name__": "trainer"}
    exec(source, names)
    return names["train"]


def audit_edit(edit):
    import transformers

    config = edit.config and transformers.AutoConfig.for_model(edit.architecture, **edit.config)
    source = edit.source(HERE / "blind")
    if not EVERYTHING:  # Two micro-batches show what eight do, in a quarter of the passes.
        source = source.replace("MICRO_BATCH = 4\n", "MICRO_BATCH = 16\n")
    return tabpg.audit_llm(trainer(source), config or edit.architecture)


@pytest.fixture(scope="module")
def Loop():
    return pytest.importorskip("tests.auditing.language.loops").Loop


@some(BLIND["FAULTS"])
def test_a_fault_planted_blind_is_wrong_and_explained(edit):
    verdict = audit_edit(edit)
    assert verdict.status == "wrong", verdict
    text = " ".join(f"{each.name} {each.text}" for each in verdict.findings).lower()
    assert any(re.search(rf"\b{re.escape(word)}", text) for word in edit.words), verdict


@some(BLIND["HARMLESS"])
def test_a_harmless_edit_passes(edit):
    assert audit_edit(edit).status == "correct"


@pytest.mark.parametrize("seed", range(20 if EVERYTHING else 2))
@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_sound_loops_pass_on_every_seed(name, seed):
    train = trainer((HERE / "blind" / f"{name}.py").read_text(encoding="utf-8"))
    verdict = tabpg.audit_llm(train, ("llama", "gpt2")[seed % 2], seed=seed, expect=name)
    assert (verdict.status, verdict.found["algorithm"]) == ("correct", name), verdict
    assert (verdict.bias < 1e-9) == (name == "rloo")


RLOO = {"advantage": "rloo", "mean": "sum"}


@pytest.mark.parametrize(
    "options, found",
    [
        ({"mean": "tokens", "drop_cut": True, "kl": "k2"}, {"algorithm": "dapo", "kl": 0.05}),
        ({**RLOO, "kl": "reward", "sampler": "gumbel"}, {"algorithm": "rloo", "kl": 0.05}),
        ({"sampler": "sorted", "kl": "exact", "entropy": 0.01}, {"kl": 0.05, "entropy": 0.01}),
        ({"lora": True, "from_folder": True, "autocast": True}, {"kl": 0.05, "temperature": 0.8}),
        ({"short_inputs": True, "shared_pad": True, "rounds": 1}, {"kl": 0.05}),
        ({"copies": 3, "prompts": 2, "group": 2}, {"algorithm": "grpo", "group": 2}),
        ({"ratio": "gspo", "epochs": 2, "prompts": 8}, {"algorithm": "gspo", "clip": 0.2}),
        ({"lagging_sampler": True}, {"clip": 0.2}),
        ({"advantage": "whitened", "group": 1, "prompts": 8}, {"algorithm": "reinforce++"}),
    ],
)
def test_other_sound_loops_are_recognised(Loop, options, found):
    verdict = tabpg.audit_llm(Loop(**options))
    assert verdict.ok and found.items() <= verdict.found.items(), verdict


@pytest.mark.parametrize("style", ["by_labels", "packed", "while_sampling"])
def test_unpadded_and_packed_loops_are_unbiased_but_for_their_kl(style):
    verdict = tabpg.audit_llm(getattr(pytest.importorskip("tests.auditing.language.styles"), style))
    assert verdict.status == "correct" and (verdict.bias < 1e-9) == (style != "packed"), verdict


def test_a_packed_row_with_no_mask_leaks():
    from tests.auditing.language.styles import packed

    assert tabpg.audit_llm(partial(packed, mask_between=False)).causes == (
        "attention-mask-missing",
    )


def test_half_precision_raises_no_alarm_and_hides_no_flipped_kl(Loop):
    import torch

    verdict = tabpg.audit_llm(Loop(dtype=torch.bfloat16, epochs=2, prompts=8))
    assert verdict.status == "correct" and "half precision" in verdict.method
    assert tabpg.audit_llm(Loop(dtype=torch.bfloat16, beta=-0.05)).causes == ("flipped-kl-sign",)


def test_a_sum_over_micro_batches_depends_on_the_split(Loop):
    class Summed(Loop):
        def reduce(self, terms, mask, whole):
            return super().reduce(terms, mask, mask)

    assert tabpg.audit_llm(Summed(micro_batches=4)).causes == ("accumulation-scale",)


def test_expect_and_allow(Loop):
    assert "groups-pooled" in tabpg.audit_llm(Loop(advantage="whitened"), expect="grpo").causes
    assert tabpg.audit_llm(Loop(top_k=50)).causes == ("sampler-truncated",)
    assert tabpg.audit_llm(Loop(top_k=50), allow="sampler-truncated").status == "variant"


def test_an_allowed_fault_does_not_excuse_a_kl_term_of_no_known_form(Loop):
    class Cubic(Loop):
        def terms(self, part):
            k1 = self.score(self.model, part)[0] - part["reference"]
            return super().terms(part) + 0.1 * k1**3

    verdict = tabpg.audit_llm(Cubic(top_k=50, kl="none"), allow="sampler-truncated")
    assert verdict.status == "inconclusive" and "no KL estimator" in verdict.explanation


def test_a_smooth_gate_is_not_the_clip_that_was_expected(Loop):
    class Gated(Loop):
        def terms(self, part):
            ratio = (self.score(self.model, part)[0] - part["old"]).exp()
            return -4 * (ratio - 1).sigmoid() * part["advantage"]

    verdict = tabpg.audit_llm(Gated(epochs=2, prompts=8), expect="grpo")
    assert (verdict.causes, verdict.found["algorithm"]) == (("other-algorithm",), "sapo")


def test_what_is_not_seen_does_not_pass(Loop):
    assert tabpg.audit_llm(lambda task: None).status == "inconclusive"
    assert tabpg.audit_llm(lambda task: 1 / 0).status == "invalid"
    verdict = tabpg.audit_llm(lambda task: Loop()(dataclasses.replace(task, max_length=9)))
    assert verdict.status == "inconclusive" and "task.max_length" in verdict.explanation


@pytest.mark.parametrize("options", [{"architecture": "lama"}, {"expect": "ppo"}, {"seed": -1}])
def test_bad_input_is_refused(options):
    with pytest.raises(tabpg.TabpgError, match=next(iter(options))):
        tabpg.audit_llm(print, **options)


@pytest.mark.parametrize(
    "estimator",
    [tabpg.GRPO(3, epsilon=0.01), tabpg.GRPO(3, deviation="sample", length="group"), tabpg.RLOO(4)],
    ids=repr,
)
def test_the_stated_bias_is_that_of_the_public_estimator(estimator):
    from tabpg.auditing.language import bias, tree
    from tabpg.checks.formulas.normalisation import Divisor, Normalisation, Scope

    random = np.random.default_rng(0)
    rewards = {(p, a): float(random.integers(3)) for p in tree.PROMPTS for a in tree.ANSWERS}
    model = tabpg.token_tree(tree.PROMPTS, [*tree.WORDS], 3, lambda p, a: rewards[p, "".join(a)])
    logits = random.normal(size=(len(tree.NODES) + 1, len(tree.ACTIONS)))
    how = Normalisation(
        Scope.GROUP,
        Scope.GROUP if estimator.deviation else Scope.NONE,
        ddof=int(estimator.deviation == "sample"),
        epsilon=estimator.epsilon,
        divisor={None: Divisor.NONE, "own": Divisor.LENGTH, "group": Divisor.GROUP}[
            estimator.length
        ],
    )
    formula = bias.Formula(how, estimator.group, gain=1 if estimator.deviation else 4 / 3)
    mean, gradient = bias.expectation(formula, logits[:-1], logits[:-1], rewards)
    moments = tabpg.moments(model, tabpg.Softmax(logits), estimator)
    assert np.allclose(mean, moments.mean[:-1], atol=1e-12)
    assert np.allclose(gradient, moments.target[:-1], atol=1e-12)


def test_the_command(capfd):
    target = f"{HERE}/blind/rloo.py:train"
    assert run(["audit", target, "--json", "--architecture", "qwen2"]) == 0
    assert json.loads(capfd.readouterr().out)["found"]["algorithm"] == "rloo"
