"""Metrics against scikit-learn, and intervals, ties and sets against known truth."""

import shutil
import tracemalloc
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

import ltmed
from benchmarks import simulation
from benchmarks.report import enlarge
from ltmed import LtmedError
from ltmed.evaluate.calibration import fit_calibration, fit_temperature
from ltmed.evaluate.collection import doubling_gains, learning_curves
from ltmed.evaluate.comparison import holm, verdict
from ltmed.evaluate.conformal import set_thresholds
from ltmed.evaluate.intervals import Sample, precision_influence
from ltmed.evaluate.metrics import (
    choose_thresholds,
    class_recalls,
    class_scores,
    group_scores,
    ranking_scores,
    run_scores,
)
from ltmed.evaluate.probabilities import reliability
from ltmed.evaluate.shift import estimate_prevalence

SEEDS = st.integers(0, 10**6)


def gaussian(counts, generator, skill=2.0):
    """Labels, and logits that are exactly right for even classes."""
    labels = np.repeat(np.arange(len(counts)), counts)
    return labels, skill * (skill * np.eye(len(counts))[labels] + generator.normal(size=(len(labels), len(counts))))


@given(SEEDS, st.integers(3, 6))
def test_single_label_metrics_equal_scikit_learns(seed, classes):
    generator = np.random.default_rng(seed)
    labels, logits = gaussian(generator.integers(1, 15, classes), generator, 0.8)
    logits, counts = logits.round(), generator.integers(1, 300, classes)  # Rounding makes ties.
    predictions, chances = logits.argmax(1), softmax(logits, axis=1)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predictions, average="macro", zero_division=0
    )
    expected = {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "balanced_accuracy": recall,
        "macro_precision": precision,
        "macro_f1": f1,
        "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
        "mean_ap": metrics.average_precision_score(np.eye(classes)[labels], chances),
        "long_tailed_accuracy": metrics.accuracy_score(
            labels, predictions, sample_weight=(counts / np.bincount(labels))[labels]
        ),
    }
    scores = run_scores(labels, logits, predictions, np.zeros(classes), counts)
    assert {name: scores[name] / 100 for name in expected} == pytest.approx(expected)
    ordered = ltmed.score_predictions(labels, chances, order=list(range(classes))[::-1]).summary
    assert ordered.loc["mae", "value"] == pytest.approx(metrics.mean_absolute_error(labels, predictions))


@given(SEEDS, st.sampled_from([0.5, 0.9, 0.95, 1.0]))
def test_multi_label_metrics_equal_scikit_learns(seed, specificity):
    generator = np.random.default_rng(seed)
    labels = np.append(generator.integers(-1, 2, 60), [0, 1])
    logits = (labels + generator.normal(size=62)).round(1)
    truth, values = labels[labels >= 0], logits[labels >= 0]
    false_alarms, hits, _ = metrics.roc_curve(truth, values, drop_intermediate=False)
    expected = [metrics.average_precision_score(truth, values), metrics.roc_auc_score(truth, values)]
    expected.append(hits[false_alarms <= 1 - specificity + 1e-9].max())
    found = ranking_scores(labels[:, None], logits[:, None], specificity)
    np.testing.assert_allclose(np.ravel(list(found.values())) / 100, expected)
    (threshold,) = choose_thresholds(labels[:, None], logits[:, None])
    precision, recall, _ = metrics.precision_recall_curve(truth, values)
    best = (2 * precision * recall / (precision + recall).clip(min=1e-12)).max()
    assert metrics.f1_score(truth, expit(values) >= threshold) == pytest.approx(best)


@given(SEEDS)
def test_reliability_equals_scikit_learns(seed):
    labels, logits = gaussian([40, 20, 9], np.random.default_rng(seed), 1.0)
    chances = softmax(logits, axis=1)
    expected = calibration_curve(chances.argmax(1) == labels, chances.max(1), n_bins=15, strategy="uniform")
    np.testing.assert_allclose(reliability(labels, chances)[["observed", "claimed"]].T / 100, expected)


@given(SEEDS)
def test_an_images_influence_on_ap_is_what_leaving_it_out_changes(seed):
    generator = np.random.default_rng(seed)
    truth = np.append(generator.integers(0, 2, 10), [0, 0, 1, 1])
    values = (truth + generator.normal(size=14)).round()
    without = [metrics.average_precision_score(np.delete(truth, row), np.delete(values, row)) for row in range(14)]
    changes = (metrics.average_precision_score(truth, values) - np.array(without)) * (1 - truth / truth.sum())
    np.testing.assert_allclose(precision_influence(truth, values), changes, atol=1e-12)


def test_the_patients_variance_is_that_of_resampling_them_within_classes():
    generator, groups = np.random.default_rng(0), np.array([0, 1, 2])
    labels, logits = gaussian([60, 40, 30], generator, 1.0)
    images = np.arange(130).repeat(generator.integers(1, 4, 130))
    measured = Sample(labels[images], images, groups).measure([logits[images]])
    scores = []
    for _ in range(2000):
        drawn = np.concatenate(
            [generator.choice(np.flatnonzero(labels == one), (labels == one).sum()) for one in groups]
        )
        rows = images.repeat(np.bincount(drawn, minlength=130)[images])
        scores.append(group_scores(class_recalls(labels[rows], logits[rows].argmax(1), 3), groups)["avg"])
    assert 100 * np.linalg.norm(measured.deviations[-1]) == pytest.approx(np.std(scores), rel=0.05)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_rejects_what_the_stepwise_rule_rejects(values):
    passing = [value * (len(values) - rank) < 0.05 for rank, value in enumerate(sorted(values))]
    assert (holm(np.array(values)) < 0.05).sum() == [*passing, False].index(False)


@pytest.mark.parametrize("name", ["usual", "2 images a patient"])
def test_intervals_cover_the_truth(name):
    assert all(93 <= share <= 98 for share in simulation.coverage(simulation.WORLDS[name], 300).values())


def test_rates_and_average_precision_are_covered():
    assert 93 <= simulation.rate_coverage(2000, 2) <= 98
    # AP of few positives is a little too high on average, and 300 studies leave 1.4 points of error.
    assert 91 <= simulation.precision_coverage(300) <= 98


def test_identical_methods_have_no_winner_and_a_true_gap_is_found():
    assert max(simulation.false_winners(simulation.World(), 150).values()) <= 6
    assert simulation.power(simulation.World(), 30)["gap_found"] >= 80


def test_the_analyses_of_many_classes_need_a_few_times_one_runs_predictions():
    folder = Path(shutil.copytree(Path(__file__).parent / "stored/version-3", "study"))
    enlarge(folder, methods=1, seeds=1, images=1500, classes=600)
    study = ltmed.load_study(folder)
    fit_calibration(np.arange(2), np.eye(2))  # So that its imports are not counted.
    tracemalloc.start()
    try:
        study.verdict, study.calibration(), study.shift(), study.prediction_sets()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * (folder / "runs/erm/seed-0/predictions.safetensors").stat().st_size


def test_sets_cover_every_class():
    coverage = simulation.set_coverage(1000)
    assert (coverage > 89.5).all() and (coverage[:-1] < 95.5).all() and coverage[-1] == 100


def test_copies_of_one_patient_do_not_calibrate_a_class():
    thresholds, counts = set_thresholds(np.zeros(30, int), np.full((30, 1), 0.7), 0.9, np.arange(30) % 8)
    assert (thresholds.tolist(), counts.tolist()) == ([0], [8])


def test_two_test_images_prove_nothing():
    labels, right = np.repeat([0, 1], [100, 2]), np.eye(2)
    table = ltmed.compare_predictions(labels, {"lucky": right[labels], "erm": right[0 * labels]}, best="lucky")
    assert table["tied_with_best"].all() and table.loc["lucky", "tail_low"] < 50
    sentences = verdict(table, "lucky")
    assert any("which chance can explain" in sentence for sentence in sentences) and "one seed" in sentences[-1]


def guessed_verdict(labels, scores):
    table = ltmed.compare_predictions(labels, {"mine": scores}, best="mine")
    return table.loc["mine", "guessing"], "no better than guessing" in " ".join(verdict(table, "mine"))


@pytest.mark.parametrize("is_multi", [False, True])
def test_the_verdict_tells_guessing_from_skill(is_multi):
    generator = np.random.default_rng(0)
    truth = np.eye(4, dtype=int).repeat([150, 50, 20, 8], axis=0)
    labels, noises = truth if is_multi else truth.argmax(1), generator.normal(size=(60, *truth.shape))
    assert sum(guessed_verdict(labels, noise)[1] for noise in noises) >= 56
    assert not any(guessed_verdict(labels, noise + 2.5 * truth)[1] for noise in noises[:5])


def test_guessing_is_the_best_constant_answer():
    labels = np.arange(4).repeat([900, 500, 200, 100])
    constant = {str(label): np.eye(4)[0 * labels + label] for label in range(4)}
    table = ltmed.compare_predictions(labels, constant)
    assert table["guessing"].tolist() == pytest.approx([table["avg"].max()] * 4) == [100 / 3] * 4
    assert all(guessed_verdict(labels, scores)[1] for scores in constant.values())


def test_guessing_findings_is_the_mean_over_every_order():
    labels = np.array([[1, 0], [1, 1], [0, 0], [0, -1], [0, 0]])
    orders = [np.column_stack([order, order]) for order in permutations(range(5))]
    expected = np.mean([class_scores(labels, order) for order in orders])
    assert Sample(labels, np.arange(5), np.array([0, 2])).guessing() == pytest.approx(expected)


def test_a_winner_picked_on_the_test_images_must_lead_by_more():
    labels, logits = gaussian([80, 40], np.random.default_rng(0), 1.2)
    scores = {"a": logits, "b": logits + [3, 0], "c": logits + [4, 0]}
    named, picked = (ltmed.compare_predictions(labels, scores, best=best)["p_worse"]["b"] for best in ("a", None))
    assert picked == pytest.approx(1.5 * named)


def test_calibration_and_estimation_find_the_truth_for_findings():
    generator = np.random.default_rng(0)

    def draw(prevalence):
        labels = (generator.random((20_000, 2)) < prevalence).astype(int)
        return labels, 3 * 2 * (2 * labels - 1 + generator.normal(size=labels.shape))

    labels, logits = draw([0.3, 0.05])
    labels[:4000, 0] = -1
    calibration = fit_calibration(labels, logits)
    np.testing.assert_allclose([calibration.temperature, *calibration.assumed], [3, 0.5, 0.5], rtol=0.06)
    np.testing.assert_allclose(estimate_prevalence(calibration, draw([0.1, 0.6])[1]), [0.1, 0.6], atol=0.02)


def test_calibration_survives_flawless_and_missing_classes():
    labels, logits = gaussian([3000, 600, 0], np.random.default_rng(0))
    calibration = fit_calibration(labels, logits, np.array([100, 20, 10]))
    np.testing.assert_allclose(calibration.assumed, 1 / 3, atol=0.1)
    assert calibration.assumed[0] == pytest.approx(calibration.assumed[1], rel=0.05)
    assert 0.05 < fit_temperature(labels, 5 * np.eye(3)[labels]) < 1


def test_learning_curves_say_which_class_gains_and_about_how_much():
    generator = np.random.default_rng(0)

    def draw(counts):
        labels = np.repeat([0, 1, 2], counts)
        return 2.5 * np.eye(30)[labels] + generator.normal(size=(len(labels), 30)), labels

    held_out = draw([1000] * 3)
    gains = doubling_gains(learning_curves(*draw([400, 200, 16]), *held_out, [0, 2]))
    doubled = learning_curves(*draw([400, 200, 32]), *held_out, [2])["recall"]
    assert gains.loc[2, "gain_if_doubled"] > 3 * gains.loc[0, "gain_if_doubled"]
    assert gains.loc[2, "gain_if_doubled"] == pytest.approx(doubled.iloc[-1] - doubled.iloc[-2], abs=6)


def test_own_scores_give_one_result_in_any_form():
    labels, logits = gaussian([30, 12, 6], np.random.default_rng(0), 1.0)
    names = ["b", "c", "a"]
    table = pd.DataFrame(softmax(logits, axis=1), columns=names).assign(image="x")
    expected = ltmed.score_predictions(labels, logits, classes=names)
    for found in (
        ltmed.score_predictions([names[label].upper() for label in labels], table),
        ltmed.score_predictions(labels.astype(float)[:, None], table[["a", "b", "c"]], classes=names),
    ):
        pd.testing.assert_frame_equal(found.per_class, expected.per_class)
        pd.testing.assert_frame_equal(found.summary, expected.summary)


@pytest.mark.parametrize(
    ("labels", "scores", "options", "message"),
    [
        ([0, 1], [[0.5, 0.5]], {}, "do not fit"),
        ([0, 2], np.eye(2), {}, "'2' are not among"),
        ([0, None], np.eye(2), {}, "not among"),
        ([0, 1], [[1, 0], [np.nan, 1]], {}, "Row 1"),
        ([0, 1, 2], [0, 1, 2], {}, "a column per class"),
        ([[0, 2], [1, 0]], np.eye(2), {}, "1 for present"),
        ([0, 1], np.eye(2), {"patients": ["a"]}, "one value for each image"),
        ([0, 1], np.eye(2), {"training_counts": {"0": 5}}, "a count for each"),
        ([0, 1], np.eye(2), {"specificity": 95}, "at most 1"),
        ([0, 1], np.eye(2), {"by": ["a", "b"]}, "a DataFrame or a dict"),
    ],
)
def test_bad_arrays_are_refused(labels, scores, options, message):
    with pytest.raises(LtmedError, match=message):
        ltmed.score_predictions(labels, scores, **options)


def test_a_saved_table_of_numbered_classes_is_read_by_its_classes():
    table = pd.DataFrame(
        {"Unnamed: 0": [0, 1], "image": [0, 1], "prediction": [0, 1], "0": [0.9, 0.2], "1": [0.1, 0.8]}
    )
    evaluation = ltmed.score_predictions([0, 1], table)
    assert (
        evaluation.per_class["sensitivity"].to_dict() == {"0": 100, "1": 100}
        and "few_shot" not in evaluation.summary.index
    )


def test_a_single_run_borrows_the_luck_of_a_method_with_seeds():
    generator = np.random.default_rng(0)
    labels, logits = gaussian([3000, 2000], generator, 1.0)
    seeds = [gaussian([3000, 2000], generator, skill)[1] for skill in (0.7, 1.0, 1.3)]
    alone, beside = (
        ltmed.compare_predictions(labels, {"one": logits} | more).loc["one"] for more in ({}, {"three": seeds})
    )
    assert beside["high"] - beside["low"] > 3 * (alone["high"] - alone["low"])
