"""Scripts and faults that were written without sight of the audit.

CI runs each sound script, and the edits to the quick ones with a sample of the rest. With
TABPG_AUDIT_SEEDS=20, every edit runs with its script's default arguments, and each sound script
runs on that many seeds.
"""

import os
import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.peers
FOLDER = Path(__file__).parent / "blind"
CASES = runpy.run_path(str(FOLDER / "faults.py"))
SEEDS = int(os.environ.get("TABPG_AUDIT_SEEDS", "1"))
QUICK = ("a2c.py", "ppo_squashed.py", "ppo_flat.py")
# With more environments, fewer rollouts show every kind of edge.
ARGUMENTS = {"ppo_flat.py": ["--num-envs", "8"]} if SEEDS == 1 else {}


def chosen(edits):
    kept = [e for i, e in enumerate(edits) if SEEDS > 1 or e.script in QUICK or i % 4 == 0]
    return pytest.mark.parametrize("edit", kept, ids=lambda edit: edit.name)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("script", CASES["CONSTANTS"])
def test_a_sound_script_passes_with_its_constants(script, seed, audit_source):
    verdict = audit_source((FOLDER / script).read_text(encoding="utf-8"), seed=seed)
    verdict.assert_ok()
    expected = CASES["CONSTANTS"][script]
    assert {name: verdict.found.get(name) for name in expected} == pytest.approx(expected, abs=1e-3)


@chosen(CASES["HARMLESS"])
def test_a_harmless_edit_passes(edit, audit_source):
    audit_source(edit.source(FOLDER), *ARGUMENTS.get(edit.script, ())).assert_ok()


@chosen(CASES["FAULTS"])
def test_a_fault_is_explained(edit, audit_source):
    verdict = audit_source(edit.source(FOLDER), *ARGUMENTS.get(edit.script, ()))
    assert verdict.status == "wrong", verdict
    said = " ".join(f"{f.name} {f.text}" for f in verdict.findings if not f.practice).lower()
    assert any(re.search(rf"\b{re.escape(word)}", said) for word in edit.words), verdict
