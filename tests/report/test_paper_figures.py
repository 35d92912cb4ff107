"""Panels in a figure whose size, fonts and colours are the user's."""

import re
from functools import cache
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure

import tabpg
from tabpg.report.style import new_axes
from tests.report.legibility import drawn_texts, faults

ESTIMATORS = {"plain": "reinforce", "with a baseline": "reinforce:baseline=value", "GAE": "gae"}
SERIES_KINDS = ["spread", "cost", "estimates", "error", "bias-variance"]
SIZES = ["axes.titlesize", "axes.labelsize", "xtick.labelsize", "ytick.labelsize"]


@cache
def compared():
    return tabpg.compare(tabpg.load("short-corridor"), None, ESTIMATORS, n=500)


@cache
def trained():
    return tabpg.train(tabpg.load("short-corridor"), None, "reinforce", 10, rate=0.001, seeds=4)


def panels():
    return Figure((6.75, 2.6), layout="constrained").subplots(1, 2)


def sizes(ax):
    return {round(text.get_fontsize(), 6) for text in drawn_texts(ax)}


def looks(ax):
    lines = [line for line in ax.lines if line.get_label() in ESTIMATORS]
    return {x.get_label(): (x.get_color(), x.get_marker(), x.get_linestyle()) for x in lines}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {9, 10, 11}),
        ({"font.size": 6}, {5.4, 6, 6.6}),
        (dict.fromkeys([*SIZES, "legend.fontsize"], 6), {6}),
    ],
)
def test_text_follows_matplotlibs_font_sizes(settings, expected):
    with matplotlib.rc_context(settings):
        for kind in ("overview", "error", "sources", "landscape"):
            assert sizes(compared().plot(new_axes(), kind=kind)) == expected
        assert sizes(trained().plot(new_axes())) == expected
        lake = tabpg.solve(tabpg.load("frozen-lake"))
        assert sizes(lake.plot(new_axes())) == expected


@pytest.mark.parametrize("size", [6, 8, 10])
@pytest.mark.parametrize("kind", ["cost", "error", "bias-variance"])
def test_panels_at_paper_width_keep_their_height_and_their_labels(kind, size):
    with matplotlib.rc_context({"font.size": size}):
        left, right = panels()
        compared().plot(left, kind=kind, title="(a)")
        for label in ESTIMATORS:
            trained().plot(right, kind="gap", label=label, title="(b)")
        assert faults(left) == []
    assert left.get_position().height > 0.55


def test_the_legend_can_be_moved_or_left_out():
    ax = trained().plot(new_axes(), legend="lower right")
    drawn_texts(ax)
    assert ax.bbox.contains(*ax.get_legend().get_window_extent().min)
    assert trained().plot(ax, legend=False).get_legend() is None
    below = compared().plot(panels()[0], kind="error", legend="below")
    drawn_texts(below)
    assert below.get_legend().get_window_extent().y1 < below.bbox.y0
    with pytest.raises(tabpg.TabpgError, match="Did you mean 'lower right'"):
        trained().plot(new_axes(), legend="lower rihgt")


def test_a_label_keeps_its_look_across_panels_in_any_order():
    left, right = panels()
    compared().plot(left, kind="error")
    for label in reversed(ESTIMATORS):
        trained().plot(right, label=label)
    assert looks(left) == looks(right)
    assert len(set(looks(left).values())) == 3


@pytest.mark.parametrize("kind", SERIES_KINDS)
def test_colours_are_chosen_by_label(kind):
    ax = compared().plot(new_axes(), kind=kind, colours={"GAE": "red", "absent": "blue"})
    marked = [line.get_color() for line in ax.lines if line.get_marker() != "None"]
    assert marked[-1] == "red" != marked[0]
    assert "blue" not in marked


def test_the_same_colours_give_the_same_look_in_another_figure():
    colours = {"GAE": "red", "plain": "black"}
    alone = trained().plot(new_axes(), label="GAE", colours=colours)
    among = compared().plot(new_axes(), kind="error", colours=colours)
    assert looks(alone)["GAE"] == looks(among)["GAE"]


@pytest.mark.parametrize("colours", [["red"], {"GAE": "reddish"}])
def test_bad_colours_are_refused(colours):
    with pytest.raises(tabpg.TabpgError, match="colours"):
        trained().plot(new_axes(), colours=colours)


def test_the_documented_recipe_is_legible_and_keeps_its_size(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "plots.md").read_text("utf-8")
    recipe = re.search(r"## A figure for a paper\n.*?```python(.*?)```", page, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    exec(recipe, names := {"tabpg": tabpg, "corridor": tabpg.load("short-corridor")})
    plt.close(names["figure"])
    assert re.search(rb"/MediaBox \[ 0 0 486 187.2 \]", (tmp_path / "paper.pdf").read_bytes())
    assert faults(names["left"]) == []
    assert names["left"].get_position().height > 0.6
    lines = [names[side].get_legend_handles_labels()[0] for side in ("left", "right")]
    assert [[line.get_color() for line in side] for side in lines] == [
        list(names["colours"].values())
    ] * 2


def test_the_overview_fits_one_column():
    with matplotlib.rc_context({"font.size": 8}):
        ax = Figure((3.25, 2.6), layout="constrained").subplots()
        compared().plot(ax, short_title=True)
        ax.figure.draw_without_rendering()
    left, right = (each.title.get_window_extent() for each in ax.figure.axes)
    assert left.x1 < right.x0 and right.x1 < ax.figure.bbox.x1


def test_an_infinite_variance_is_named_wherever_it_leaves_a_gap():
    def reweighted(step):
        return {"term": step.ratio * step.reward, "decay": 0.9, "discount": 0.9 * step.ratio}

    mdp, policy = tabpg.garnet(3, 2, 2, gamma=0.9), tabpg.Softmax([[3.0, 0.0]] * 3)
    wild = tabpg.Trace(reweighted, behaviour="uniform")
    table = tabpg.compare(mdp, policy, [wild, "gae"], n=200)
    assert table[0].verdict == "biased"
    run = tabpg.train(mdp, policy, wild, 2, rate=1e-6, seeds=1, moments=True)
    for ax in (table.plot(kind="cost"), table.plot(kind="error"), run.plot(kind="variance")):
        assert any("infinite" in text.get_text() for text in drawn_texts(ax))
        plt.close(ax.figure)
