"""Published files that cannot be shipped, in the folder that TABPG_PUBLIC_MODELS names.

Its expected.json gives, for each file, either gamma, uniform_J and optimal_J, or `refuse`.
"""

import json
import os
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import tabpg

FOLDER = os.environ.get("TABPG_PUBLIC_MODELS")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text("utf-8")) if FOLDER else {}
CAUSES = {
    "craam_small_oneaction_outcomes.csv": "idoutcome holds several models",
    "bad_floatreset.v0.pomdp": "line 41: expected a number.*found 'OO'",
    "bad_mini-hall2.pomdp": "action 0, state 12 is all zero",
    "bad_paint_rowsum2.POMDP": r'state "TERM".*sum to 2, not 1 \(3 rows of O',
}
pytestmark = pytest.mark.skipif(not FOLDER, reason="TABPG_PUBLIC_MODELS is not set")


@pytest.mark.parametrize("name", [name for name in EXPECTED if "refuse" not in EXPECTED[name]])
def test_a_public_file_gives_its_values(name):
    expected = EXPECTED[name]
    model = tabpg.load(Path(FOLDER, name), gamma=expected["gamma"])
    assert_allclose(tabpg.solve(model).J, expected["uniform_J"], rtol=1e-9)
    assert_allclose(tabpg.optimal(model).J, expected["optimal_J"], rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "refuse" in EXPECTED[name]])
def test_a_faulty_public_file_is_refused_for_its_fault(name):
    with pytest.raises(tabpg.ModelError, match=CAUSES[name]):
        tabpg.load(Path(FOLDER, name))
