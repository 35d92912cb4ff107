"""Each study's finding, against a closed form or another method, and the gallery's numbers."""

import json
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import comb, expit, logit, softmax

import tabpg
from analysis.__main__ import FOLDER, GALLERY, NAMES, main, shrink
from analysis.action_baselines import with_action_baseline

SECTIONS = (GALLERY.parent / "gallery.md").read_text("utf-8").split("\n## ")[1:]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies") / "new"
    main(["--quick", "--out", str(folder)])
    return folder


@pytest.fixture
def read(out):
    def findings_and_curves(name):
        numbers = json.loads((out / f"{name}.json").read_text(), parse_constant=pytest.fail)
        return numbers["findings"], numbers["curves"]

    return findings_and_curves


def slope(x, y):
    return np.polyfit(np.log(x), np.log(y), 1)[0]


def rounds_to(value, text):
    number, _, margin = text.replace("−", "-").replace(",", "").partition(" ± ")
    shown = Decimal(number)
    return abs(value - float(shown)) <= float(margin or 0.5 * 10.0 ** shown.as_tuple().exponent)


@pytest.mark.parametrize("name", NAMES)
def test_the_gallery_quotes_what_a_study_writes(name, read, out):
    (section,) = [text for text in SECTIONS if f"`python analysis/{name}.py`" in text]
    quoted = re.findall(r"\*\*(.+?)\*\*", section)
    for (what, value), text in zip(read(name)[0].items(), quoted, strict=True):
        assert rounds_to(value, text), (what, value, text)
    assert f"(figures/{name}.png)" in section
    with Image.open(out / f"{name}.png") as picture:
        assert picture.width > 1000


def test_a_misquoted_number_is_noticed():
    assert rounds_to(-11.657, "−11.66") and rounds_to(2_683_939, "2.7e6")
    assert not rounds_to(-11.657, "−11.6") and not rounds_to(29_621, "29,620")
    assert rounds_to(85.5, "83 ± 3") and not rounds_to(86.5, "83 ± 3")


def test_the_gallery_has_no_other_sections():
    assert len(SECTIONS) == len(NAMES) == 15


def test_the_ladder_only_descends_and_the_critic_is_its_longest_step(read):
    _, curves = read("variance_ladder")
    for name in ["short-corridor", "world-4x3", "frozen-lake"]:
        variance = np.array(curves[name]["variance"])
        cuts = variance[:-1] / variance[1:]
        assert cuts.min() > 1 - 1e-9 and curves["rungs"][cuts.argmax() + 1] == "TD error"
        chance = curves[name]["from transitions"]
        assert chance[1] == pytest.approx(chance[2])


def test_the_textbook_baseline_is_worse_than_v_in_the_corridor_by_sampling_too(read):
    findings, curves = read("baselines")
    assert np.min(curves["garnets"]["lower quartile"]) > 0 < np.min(curves["corridor"]["excess"])
    assert findings["garnets: textbook optimum, excess %"] < 1 < findings["garnets: V, excess %"]

    mdp = tabpg.load("short-corridor")
    policy = tabpg.Gibbs(mdp.features, [logit(0.95), 0])

    def variances(baseline):
        spec = f"reinforce:baseline={baseline}"
        runs = [tabpg.sample(mdp, policy, spec, n=20_000, seed=seed) for seed in range(20)]
        return np.array([run.variance.sum() for run in runs])

    for baseline, name in [("value", "V"), ("weighted", "textbook optimum")]:
        ratio = 1 + findings[f"corridor: {name}, excess %"] / 100
        best, sampled = variances("optimal"), variances(baseline)
        for claim, holds in [(ratio, True), (1, False)]:
            gap = sampled - claim * best
            assert (abs(gap.mean()) < 4 * gap.std(ddof=1) / np.sqrt(len(gap))) == holds


def test_variance_grows_as_the_cube_the_square_and_the_first_power(read):
    _, curves = read("horizon")
    for what in ("horizon", "discount"):
        powers = [slope(curves["lengths"][-2:], each[-2:]) for each in curves[what].values()]
        assert_allclose(powers, [3, 2, 1, 2], atol=0.03)


def test_gae_bias_is_linear_in_the_error_and_a_worse_critic_needs_a_higher_lambda(read):
    findings, curves = read("gae_lambda")
    small, large = curves["critic off by 10%"], curves["critic off by 100%"]
    assert_allclose(curves["exact critic"]["bias %"], 0, atol=1e-8)
    assert_allclose(large["bias %"], 10 * np.array(small["bias %"]), atol=1e-8)
    assert (np.diff(large["bias %"]) < 0).all() and large["bias %"][-1] < 1e-8
    assert large["variance"][1] < large["variance"][0]
    assert (np.diff([value for what, value in findings.items() if "best" in what]) > 0).all()


def test_the_dropped_update_has_the_curl_of_its_closed_form(read):
    findings, curves = read("dropped_discount")
    # By Green's theorem the climb is the integral of (1 − γ) σ′(x) σ′(y) over the disc.
    x = np.linspace(-2, 2, 20_001)
    strips = expit(x) * expit(-x) * (2 * expit(np.sqrt(4 - x**2)) - 1)
    climb = findings["climb round the loop without gamma^t"]
    assert climb == pytest.approx(0.5 * np.trapezoid(strips, x), rel=1e-5)
    assert abs(curves["climb"]["gradient"][-1]) < 1e-9
    assert (np.diff(curves["P(the better action)"]["without γᵗ"]) < 0).all()
    for degrees in curves["degrees"].values():
        assert 0 < max(degrees) < 90 and degrees[-1] < 1e-6


@pytest.mark.parametrize(("model", "common_power"), [("short-corridor", -0.5), ("lq-scalar", 0)])
def test_common_numbers_change_the_power_of_the_step(read, model, common_power):
    found = read("finite_differences")[1][model]
    for name, power in [("independent", -1), ("common numbers", common_power)]:
        errors = found[f"differences, {name}"]
        assert slope(found["step"][:6], errors[:6]) == pytest.approx(power, abs=0.1)
    wins = min(found["differences, common numbers"]) < found["REINFORCE less V"]
    assert wins == (model == "lq-scalar")


def test_the_corridor_has_its_closed_form_and_a_baseline_saves_runs(read):
    findings, curves = read("short_corridor")
    p = np.array(curves["P(right)"])
    assert_allclose(curves["J"], -2 * (2 - p) / (p * (1 - p)))
    assert findings["best P(right)"] == pytest.approx(2 - np.sqrt(2), abs=1e-5)
    plain, centred = (curves[f"{name}: % solved"]["2⁻⁹"] for name in ("no baseline", "baseline V"))
    stderr = np.sqrt((plain * (100 - plain) + centred * (100 - centred)) / 1000)
    assert centred - plain > 3 * stderr


def test_gpomdp_trades_bias_for_noise(read):
    findings, curves = read("gpomdp_beta")
    assert findings["bias at beta 0, %"] == pytest.approx(7.70765274702)
    memory = 1 / (1 - np.array(curves["beta"][-3:]))
    powers = [
        slope(memory, curves[name][-3:]) for name in ("bias", "noise", "noise, best baseline")
    ]
    assert_allclose(powers, [-1, 1, 0.5], atol=0.05)
    assert (np.diff([value for what, value in findings.items() if "best beta" in what]) > 0).all()


def test_the_plateau_lasts_as_long_as_a_separate_program_found(read):
    plain, natural, plain_error, natural_error = read("natural_gradient")[0].values()
    assert (plain, natural) == pytest.approx((2.683939e6, 2.24491798), rel=1e-4)
    assert 0 < natural_error < plain_error / 10


def test_group_weights_have_their_closed_forms(read):
    _, curves = read("group_estimators")
    n, k, p = 8, np.arange(9), np.array(curves["chance"])[:, None]
    weights = comb(n, k) * p ** (k - 1.0) * (1 - p) ** (n - k - 1.0) * np.sqrt(k * (n - k)) / n
    assert_allclose(curves["GRPO"]["weight"], weights.sum(axis=1))
    assert_allclose(curves["GRPO"]["penalty"], 2 / (3 * np.array(curves["length"]) - 1))
    for name, weight in [("RLOO", 1), ("Dr. GRPO", (n - 1) / n)]:
        assert_allclose(curves[name]["weight"], weight)
        assert_allclose(curves[name]["penalty"], 1)
        assert_allclose(curves[name]["degrees"], 0, atol=1e-6)


def test_a_coin_beats_both_deterministic_policies_and_ascent_finds_it(read):
    findings, curves = read("best_policy")
    p = np.array(curves["chance"])
    assert_allclose(curves["aliased-pair"], -((2 * p - 1) ** 2), atol=1e-12)
    assert_allclose(curves["hold-or-sell"], (1 + 9 * p) * sum((1 - p) ** t for t in range(10)))
    best = findings["hold-or-sell: best chance"]
    assert_allclose(curves["P(sell), one policy for all steps"], best, atol=1e-3)
    assert_allclose(curves["P(sell), a policy per step"], [0] * 9 + [1], atol=1e-2)


def test_the_rates_of_convergence_have_their_closed_forms(read):
    findings, _ = read("convergence_rates")
    rewards, rate, entropy = np.array([1, 0.9, 0.1]), 0.4, 0.2
    # In the end each of the two losing arms costs 1 / (3 · rate · t).
    assert findings["softmax: gap times updates"] == pytest.approx(2 / (3 * rate), rel=0.04)

    # Near the optimum the gap is quadratic, and its slowest direction shrinks by a fixed factor.
    def updates_per_tenfold_cut(factor):
        return -0.5 / np.log10(factor)

    best = softmax(rewards / entropy)
    curvature = entropy * np.linalg.eigvalsh(np.diag(best) - np.outer(best, best))[1]
    expected = updates_per_tenfold_cut(1 - rate * curvature)
    assert findings["entropy: updates per tenfold cut"] == pytest.approx(expected, rel=0.04)
    assert findings["entropy: J given up"] == pytest.approx(1 - best @ rewards)

    def gaps(theta, probabilities, gradient):
        for _ in range(4000):
            pi = probabilities(theta)
            yield 1 - pi @ rewards
            theta = theta + rate * gradient(theta, pi, rewards - pi @ rewards)

    start = np.array([0.03, 0.873, 0.097])
    runs = {
        "softmax": gaps(np.log(start), softmax, lambda theta, pi, advantage: pi * advantage),
        "escort": gaps(
            np.sqrt(start),
            lambda theta: theta**2 / (theta @ theta),
            lambda theta, pi, advantage: 2 * theta * advantage / (theta @ theta),
        ),
    }
    for name, run in runs.items():
        updates = next(update for update, gap in enumerate(run) if gap < 0.05)
        assert findings[f"{name}: updates to escape from 0.03"] == updates


def test_a_low_baseline_commits_as_often_as_in_a_plain_loop(read):
    findings, curves = read("committal_baselines")
    assert_allclose(curves["variance"], [2, 0, 2], atol=1e-12)

    def stuck(offset, runs=20_000):
        """The natural gradient of the one log-odds is the score over p(1 − p)."""
        rng, odds = np.random.default_rng(0), np.zeros(runs)
        for _ in range(500):
            p = expit(odds).clip(1e-12, 1 - 1e-12)
            better = rng.random(runs) < p
            odds += 0.1 * (better - (1 - p + offset)) * np.where(better, 1 / p, -1 / (1 - p))
        return np.mean(expit(odds) < 0.05)

    shares = {offset: stuck(offset) for offset in (-2, 2)}
    for offset in shares:
        found = findings[f"offset {offset:+}: runs stuck, natural gradient, %"] / 100
        for other, share in shares.items():
            stderr = np.sqrt(share * (1 - share) / 400)
            assert (abs(found - share) < 4 * stderr) == (other == offset)


def test_the_action_baseline_is_unbiased_and_saves_what_a_sample_says(read):
    findings, _ = read("action_baselines")
    mdp = tabpg.load("gridworld-5x5")
    exact = tabpg.moments(mdp, None, with_action_baseline(1))
    assert exact.verdict == "unbiased" and exact.step_sources.actions.sum() < 1e-20

    def variances(estimator):
        runs = [tabpg.sample(mdp, None, estimator, n=2000, seed=seed) for seed in range(20)]
        return np.array([run.variance.sum() for run in runs])

    before, after = variances("reinforce:baseline=value"), variances(with_action_baseline(1))
    for saved, holds in [(findings["gridworld-5x5: saved at lambda 1, %"], True), (0, False)]:
        gap = after - (1 - saved / 100) * before
        assert (abs(gap.mean()) < 4 * gap.std(ddof=1) / np.sqrt(len(gap))) == holds

    # With the exact critic and no chance in a transition, only the sum over the actions is left.
    ratio = [tabpg.moments(mdp, None, e).total_variance for e in ("all-actions", "actor-critic")]
    saved = findings["gridworld-5x5: saved at lambda 0, %"]
    assert saved == pytest.approx(100 * (1 - ratio[0] / ratio[1]))


def test_vtrace_has_the_bias_of_the_behaviours_visits_and_a_finite_variance(read):
    findings, curves = read("vtrace_lag")
    lake = tabpg.load("frozen-lake")
    ascent = tabpg.train(lake, None, "exact", 32, rate=0.05, optimizer="adam", seeds=1, thetas=True)
    new, old = ascent.thetas[0, [32, 28]]
    truth, visits = tabpg.solve(lake, tabpg.Softmax(new)), tabpg.solve(lake, tabpg.Softmax(old)).rho
    pi = softmax(new, axis=1)
    # Untruncated, each state's term is exact, and only the visits to the states are wrong.
    mean = visits[:, None] * pi * (truth.Q - truth.V[:, None])
    bias = 100 * np.linalg.norm(mean - truth.gradient) / np.linalg.norm(truth.gradient)
    assert findings["V-trace, not truncated: bias at lag 4, %"] == pytest.approx(bias)

    truncated, _, full, _ = curves["variance"]
    assert (np.diff(truncated) < 0).all() and full[-1] is None
    lower, _, upper = np.array(curves["quartiles of J"])[:, -1].T
    assert lower[0] > upper[1:3].max()


def test_a_script_runs_from_any_folder_and_in_full_finds_the_same(read, tmp_path):
    command = [sys.executable, FOLDER / "horizon.py", "--format", "pdf"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    written = tmp_path / "out" / "figures"
    assert (written / "horizon.pdf").read_bytes().startswith(b"%PDF")
    full, (findings, curves) = json.loads((written / "horizon.json").read_text()), read("horizon")
    assert full["findings"] == pytest.approx(findings)
    assert len(full["curves"]["lengths"]) > len(curves["lengths"])


def test_gallery_pictures_are_small_and_never_quick(out, tmp_path):
    shrink(out / "horizon.png", small := Path(tmp_path, "small.png"))
    assert small.stat().st_size < (out / "horizon.png").stat().st_size / 2
    with pytest.raises(SystemExit):
        main(["--gallery", "--quick"])
