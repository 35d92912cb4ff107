import numpy as np
import pytest

import tabpg


def test_overrides_replace_the_sources_settings():
    model = tabpg.load("Short_Corridor", gamma=0.5, horizon=3, start="third")
    assert (model.gamma, model.horizon, model.start.tolist()) == (0.5, 3, [0, 0, 1, 0])
    assert tabpg.load(model) is model
    assert tabpg.load(model, horizon=None).horizon is None
    assert tabpg.load(model, average=True).objective == "average reward"
    assert tabpg.load(tabpg.load("lq-scalar"), horizon=4).horizon == 4


def test_memory_is_added_after_the_overrides():
    expected = tabpg.with_memory(tabpg.load("tiger", start="tiger-left"), 2)
    assert tabpg.load("tiger", start="tiger-left", memory=2) == expected


def test_a_file_is_routed_by_its_extension_in_any_case(tmp_path):
    (tmp_path / "loop.CSV").write_text("state,action,next_state,probability,reward\n0,0,0,1,2\n")
    (tmp_path / "loop.MDP").write_text(
        "discount: 0.5 values: reward states: 1 actions: 1 T: 0 identity R: 0 : 0 : 0 2"
    )
    table, stream = tabpg.load(tmp_path / "loop.CSV"), tabpg.load(str(tmp_path / "loop.MDP"))
    assert table.name == stream.name == "loop"
    assert [tabpg.solve(model).J for model in (table, stream)] == pytest.approx([200, 4])
    assert sum("by default" in note for note in table.notes) == 1
    assert not any("by default" in note for note in stream.notes)


@pytest.mark.parametrize(
    ("source", "options", "fault"),
    [
        ("short-coridor", {}, "Did you mean 'short-corridor'"),
        ("Taxi-v4", {}, "Did you mean 'gym:Taxi-v4'"),
        ("", {}, "no problem named ''"),
        ("missing.toml", {}, "no file missing.toml"),
        ("missing.npz", {}, "Cannot read missing.npz"),
        ("model.xlsx", {}, "format of 'model.xlsx' is unknown"),
        ("a\0.toml", {}, "unknown"),
        ("x" * 5000 + ".toml", {}, "Cannot read"),
        (np.eye(2), {}, "Cannot load a ndarray"),
        (None, {}, "Cannot load a NoneType"),
        ("forest", {"gama": 0.5}, "Did you mean 'gamma'"),
        ("forest", {"idoutcome": 1}, "only CSV files"),
        ("forest", {"memory": 0}, "at least 1"),
        ("forest", {"start": "yung"}, "Did you mean 'young'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_wrong_source_gets_one_clear_line(source, options, fault):
    with pytest.raises(tabpg.ModelError, match=fault):
        tabpg.load(source, **options)
