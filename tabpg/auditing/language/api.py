"""`tabpg.audit_llm`."""

import tempfile
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tabpg.auditing.language.judging import judge
from tabpg.auditing.language.naming import EXPECTED
from tabpg.auditing.language.recording import Transcript
from tabpg.auditing.report import Report, Unseen
from tabpg.auditing.running import SECONDS, Ending, Outcome
from tabpg.auditing.verdict import Audit, checked_options
from tabpg.checks.options import names_in
from tabpg.errors import TabpgError
from tabpg.estimators.base import function_name

if TYPE_CHECKING:
    from tabpg.auditing.language.task import Task

_OUT_OF_SIGHT = "an inference server, several processes, and kernels that run only on a GPU"


class LanguageAudit(Audit):
    """Its explanation begins with the algorithm, and its `estimator` has no KL term."""

    @property
    def explanation(self) -> str:
        opening = f"It runs {self.target}.\n" if self.target else ""
        return (opening + super().explanation).strip()


def audit_llm(
    train: "Callable[[Task], object]",
    architecture: Any = "llama",
    *,
    expect: str | None = None,
    allow: str | Iterable[str] = (),
    seconds: float = SECONDS,
    seed: int = 0,
) -> Audit:
    """Run a language model's trainer on a tiny task, and judge its gradient.

    Args:
        train: `train(task)` builds your trainer and runs it. The task has a `model`, also saved in
            `folder`, its `tokenizer`, `prompts`, `max_length` for completions, and
            `reward(prompts, completions, **ignored)`. It is stopped once enough has been seen, and
            called again if it ends sooner.
        architecture: A `transformers` model type, which gets no dropout, or a config, which is
            shrunk and keeps its own.
        expect: The algorithm that it must be: "grpo", "dr-grpo", "dapo", "gspo", "cispo", "rloo",
            "reinforce" or "reinforce++". By default any published one passes.
        allow: The names of faults that you intend.
        seconds: The time limit.
        seed: The seed of the model, the rewards and the draws.

    >>> def train(task):
    ...     config = trl.GRPOConfig(max_completion_length=task.max_length, use_cpu=True)
    ...     prompts = datasets.Dataset.from_dict({"prompt": task.prompts})
    ...     trl.GRPOTrainer(task.folder, task.reward, config, prompts).train()
    >>> tabpg.audit_llm(train, "qwen2").found["algorithm"]  # doctest: +SKIP
    'dapo'
    """
    if not callable(train):
        raise TabpgError(f"train is {train!r}; it must be a function of one argument, the task.")
    seconds, seed = checked_options(expect, list(EXPECTED), seconds, seed)
    if not (find_spec("torch") and find_spec("transformers")):
        raise TabpgError("audit_llm needs transformers. Run: pip install torch transformers")
    from tabpg.auditing.language.experiment import Experiment
    from tabpg.auditing.language.task import TaskSource

    with tempfile.TemporaryDirectory(prefix="tabpg-") as folder:
        probe = TaskSource(architecture, folder, seed)
        experiment = Experiment(train, probe, seed)
        outcome = experiment.run(seconds)
    seen, allowed = experiment.recording, names_in(allow)
    report = Report(seen.findings, fields={"method": _method(seen)})
    try:
        if seen.rows and outcome.ending != Ending.CRASHED:
            judge(seen, probe.rewards, EXPECTED.get(expect or ""), report)
    except Unseen as reason:
        report.doubts.append(str(reason))
    report.not_exercised.append(_OUT_OF_SIGHT)
    # What could not be explained is likely to follow from a fault, if there is one.
    is_wrong = report.faults.difference(allowed)
    report.doubts = [] if is_wrong else [*report.doubts, *_doubts(seen, outcome)][:1]
    return LanguageAudit.concluded(function_name(train), report, outcome, allowed)


def _doubts(seen: Transcript, outcome: Outcome) -> list[str]:
    """Why a verdict with no fault in it is still no pass."""
    if seen.unseen:
        return list(seen.unseen)
    if outcome.ending == Ending.OUT_OF_TIME:
        return ["It ran out of time. Use smaller batches, or raise `seconds`."]
    if not seen.answers:
        return ["It never called task.reward in this process, so there is nothing to judge."]
    if not seen.rows:
        return [
            "No step of a torch.optim optimiser followed a backward pass through the task's model. "
            "A trainer that runs the model elsewhere, or on inputs_embeds, can't be seen."
        ]
    return []


def _method(seen: Transcript) -> str:
    text = f"It was watched for {seen.updates} updates, on {len(seen.answers)} answers."
    if seen.is_half:
        return f"{text} It computes in half precision, so the tolerance is {seen.tolerance:.0%}."
    if seen.has_autocast:
        return f"{text} Autocast to half precision was switched off, for exact sums."
    return text
