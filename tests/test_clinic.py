"""Prevalence, costs and sets in `predict`, and scoring another cohort."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import COUNTS, TINY, blobs, split_images
from PIL import Image
from sklearn.metrics import confusion_matrix

import ltmed
from ltmed import LtmedError
from ltmed.cli import main
from ltmed.deploy.clinic import read_costs, read_prevalence
from ltmed.evaluate.probabilities import expected_calibration_error

CLASSES = list(COUNTS)


@pytest.fixture(scope="module")
def model(study):
    return study.model("erm")


@pytest.fixture
def cohort():
    """Other images of the same kind, two to a patient, with the classes in another order and letter case."""
    images, labels = blobs([16, 30, 20, 14])
    Path("cohort").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image[:, ::-1]).save(f"cohort/Smith{number}.png")
    table = pd.DataFrame(
        {"file": [f"Smith{number}.png" for number in range(80)], "patient": [f"Doe{n // 2}" for n in range(80)]}
    )
    table = table.assign(
        label=[CLASSES[label].upper() for label in labels], site=["<A>", "b", "B ", ""] * 20, age=range(10, 90)
    )
    table[::-1].to_csv("labels.csv", index=False)
    return table.assign(truth=labels)


def test_a_prevalence_multiplies_the_odds(model, data):
    images = split_images(data, "val")
    even, skewed = (model.predict(images, prevalence=given)[CLASSES] for given in ("uniform", [6, 2, 1, 1]))
    np.testing.assert_allclose(skewed.iloc[:, 0] / skewed.iloc[:, 1], 3 * even.iloc[:, 0] / even.iloc[:, 1], rtol=1e-4)
    named, counted = (model.predict(images, prevalence=given)[CLASSES] for given in ("validation", data.counts("val")))
    np.testing.assert_allclose(named, counted, rtol=1e-5)


def test_only_a_rule_changes_the_prediction(study, model, data):
    images, scored = split_images(data, "test"), study.outcome(*study.pick("erm", None))[1]
    for options in ({}, {"raw": True}, {"prevalence": "uniform"}, {"prevalence": [0, 0, 0, 1]}):
        assert model.predict(images, **options)["prediction"].map(CLASSES.index).tolist() == scored.tolist()
    assert set(model.predict(images, prevalence=[0, 0, 0, 1], rule="likeliest")["prediction"]) == {CLASSES[3]}
    with pytest.raises(LtmedError, match="Did you mean 'likeliest'"):
        model.predict(images, rule="likely")
    with pytest.raises(LtmedError, match="raw scores or for a prevalence"):
        model.predict(images, raw=True, prevalence="uniform")


def test_the_assumed_prevalence_follows_the_method():
    study = ltmed.compare("phantom", "erm,logit_adjust_posthoc", 1, **TINY)
    plain, adjusted = (study.model(method).assumed_prevalence for method in ("erm", "logit_adjust_posthoc"))
    shares = adjusted * study.training_counts
    np.testing.assert_allclose(plain, shares / shares.sum(), rtol=0.1)
    assert plain.iloc[0] > 10 * plain.iloc[-1] and "assumed prevalence" in study.model().card

    data, model = ltmed.load_data("phantom"), study.model("erm")
    images = split_images(data, "test")[np.isin(data.labels("test"), [1, 2])]
    table = model.predict(images, prevalence="estimate")
    assert sum(table.attrs["prevalence"][name] for name in data.classes[1:3]) > 0.6
    with pytest.raises(LtmedError, match="needs 50 images"):
        model.predict(images[:9], prevalence="estimate")


def test_costs_decide(model, data):
    images, costs = split_images(data, "test"), pd.DataFrame(1 - np.eye(4), CLASSES, CLASSES)
    table = model.predict(images, costs=costs.iloc[::-1, [1, 0, 3, 2]])
    assert table["decision"].equals(model.predict(images, rule="likeliest")["prediction"])
    limit = table[CLASSES].max(axis=1).quantile(0.25, "midpoint") + 1e-5  # Not any image's own probability.
    referred = model.predict(images, costs=costs.assign(refer=1 - limit))["decision"] == "refer"
    assert referred.equals(table[CLASSES].max(axis=1) < limit)


def test_findings_take_a_prevalence_and_costs(findings_study, findings):
    model, images, names = findings_study.model("erm"), split_images(findings, "test"), findings.classes
    table = model.predict(images, costs={name: {"False alarm": 1, "missed": 3} for name in names})
    assert table["prediction"].equals(model.predict(images)["prediction"])
    assert table["decision"].tolist() == ["|".join(np.array(names)[row]) for row in (table[names] > 0.25).to_numpy()]
    rare = model.predict(images, prevalence=dict.fromkeys(names, "1%"))
    assert rare["prediction"].equals(table["prediction"])
    likeliest = ["|".join(np.array(names)[row]) for row in (table[names] > 0.5).to_numpy()]
    assert model.predict(images, rule="likeliest")["prediction"].tolist() == likeliest
    assert (rare[names] <= table[names]).all(axis=None) and rare[names].mean().sum() < table[names].mean().sum()


def test_sets_come_from_test_images_and_keep_a_class_that_is_too_small(model, data):
    with pytest.warns(UserWarning, match="so every set has them"):
        sets = model.predict(split_images(data, "test"), coverage=0.8)["prediction_set"].str.split("|")
    has_common = sets.map(lambda names: "common" in names)[data.labels("test") == 1]
    assert sets.map(lambda names: CLASSES[0] in names).all() and 17 <= has_common.sum() <= 18
    assert model.description["sets"]["patients"] == data.counts("test").tolist()


def test_a_model_without_test_images_needs_a_cohort_for_sets(data, cohort):
    model, image = ltmed.fit(data, **TINY), data.source.images[0]
    with pytest.raises(LtmedError, match="calibrate_sets"):
        model.predict(image, coverage=0.8)
    saved = ltmed.load_model(model.calibrate_sets("cohort", labels="labels.csv").save("model"))
    assert saved.description["sets"]["patients"] == [8, 15, 10, 7] and "prediction_set" in saved.predict(
        image, coverage=0.8
    )


@pytest.mark.parametrize(
    "text",
    [
        "class,prevalence\na,0.75\nb c,0.25\n",
        "\ufeffOur clinic\r\n\r\nDiagnosis;Share\r\nB  C;25,0 %\r\n;\r\nA;75%\r\n",
        "\tn\t\n\ta\t300\n\tb c\t100\n",
        "a,3\nb c,1",
        ",share,class,remark\n0,3,a,checked\n1,1,b c,\n",
    ],
)
def test_prevalence_as_people_save_it(text):
    Path("shares.csv").write_bytes(text.encode())
    np.testing.assert_allclose(read_prevalence("shares.csv", ["a", "b c"], False), [0.75, 0.25])


def test_costs_as_pandas_saves_them():
    table = pd.DataFrame([[5, 0, 1], [0, 2, 1]], ["1", "0"], ["0", "1", "refer"])
    table.to_csv("costs.csv", index_label="true")
    table.to_excel("costs.xlsx", startrow=2, startcol=1)
    for given in ("costs.csv", "costs.xlsx", table, table.reset_index(), pd.read_csv("costs.csv")):
        actions, costs = read_costs(given, ["0", "1"], False)
        assert (actions, costs.tolist()) == (["0", "1", "refer"], [[0, 2, 1], [5, 0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,n\nnevus,3\n", "no row for 'wart'"),
        ("class,n\nnevus,3\nwartt,1\n", "Did you mean 'wart'"),
        ("class,n\nnevus,3\nwart,1\nWart,1\n", "several rows"),
        ("class,n\nnevus,3\nwart,\n", "Write a number"),
        ("class;n\nnevus;1,200\nwart;30\n", "thousands comma"),
        ("class,n\nnevus,96\nwart,4%\n", "percent sign"),
        ("class,n\nnevus,3\nwart,-1\n", "negative"),
        ("class,n,m\nnevus,3,1\nwart,1,1\n", "one column"),
        ("", "one table"),
    ],
)
def test_a_bad_prevalence_is_refused(text, message):
    Path("shares.csv").write_text(text)
    with pytest.raises(LtmedError, match=f"In shares.csv.*{message}"):
        read_prevalence("shares.csv", ["nevus", "wart"], False)


def test_the_options_reach_the_command(study, cohort, capsys):
    pd.DataFrame(1 - np.eye(4), CLASSES, CLASSES).to_csv("costs.csv")
    options = "--prevalence estimate --costs costs.csv --coverage 0.9 --flag-unfamiliar --rule likeliest --out out.csv"
    assert main(["predict", str(study.folder), "cohort", *options.split()]) == 0
    table, printed = pd.read_csv("out.csv"), capsys.readouterr().err
    assert list(table.columns[-4:]) == ["decision", "prediction_set", "unfamiliar", "error"] and len(table) == 80
    assert table["prediction"].equals(table["decision"])
    assert "calibrated for this prevalence" in printed and "ltmed: Too few patients" in printed

    assert main(["predict", str(study.folder), "cohort", "--raw", "--no-flag-unfamiliar", "--out", "out.csv"]) == 0
    table, model = pd.read_csv("out.csv"), study.model()
    raw = model.chances(model.logits(model.squares(list(map(Path, table["image"])))))
    np.testing.assert_allclose(table.iloc[:, 2:-1], raw, atol=1e-5)
    assert "calibrated" not in capsys.readouterr().err


def test_evaluate_counts_what_predict_answers(model, cohort):
    model.save("model")
    assert main(["evaluate", "model", "cohort", "--labels", "labels.csv", "--by", "SITE,age", "--out", "result"]) == 0
    said = model.predict("cohort/" + cohort["file"])["prediction"].map(CLASSES.index)
    matrix, order = confusion_matrix(cohort["truth"], said), [1, 2, 3, 0]
    table, hits = pd.read_csv("result/per_class.csv"), matrix.diagonal()
    with np.errstate(invalid="ignore"):
        expected = [hits / matrix.sum(1), 1 - (matrix.sum(0) - hits) / (80 - matrix.sum(1)), hits / matrix.sum(0)]
    np.testing.assert_allclose(
        table[["sensitivity", "specificity", "ppv"]].T / 100, np.array(expected)[:, order], atol=1e-6
    )
    assert table["patients"].tolist() == [15, 10, 7, 8] and (table["sensitivity_high"] > table["sensitivity_low"]).all()
    sizes = pd.read_csv("result/by_group.csv").groupby(["column", "value"], sort=False)["images"].sum()
    assert sizes["site"].to_dict() == {"<A>": 20, "B": 40, "not given": 20} and sizes["age", "10 to 29"] == 20
    written = "".join(
        part.partition('"')[2] for part in ('"' + Path("result/evaluation.html").read_text()).split("base64,")
    )
    assert not [word for word in ("Smith", "Doe1", "<A>", "<b>rare") if word in written]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--by sight", "Did you mean 'site'"),
        ("--by patient", "names patients"),
        ("--by file", "names patients"),
        ("--out cohort", "not overwritten"),
        ("--split tst", "Did you mean 'test'"),
    ],
)
def test_a_bad_evaluation_is_refused(words, message, study, cohort, capsys):
    assert main(["evaluate", str(study.folder), "cohort", "--labels", "labels.csv", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_cohort_may_lack_classes_but_brings_new_ones_only_on_request(model, cohort):
    labels = cohort.drop(columns="truth").assign(label=["common"] * 50 + ["comon"] * 30)
    with pytest.raises(LtmedError, match="Did you mean 'common'.*--allow-unknown"):
        model.evaluate("cohort", labels=labels)
    found = model.evaluate("cohort", labels=labels, allow_unknown=True).per_class
    said = model.predict("cohort/" + cohort["file"])["prediction"] == "common"
    assert found.loc["common", "specificity"] == pytest.approx(100 * (1 - said[50:].mean()))
    assert found["sensitivity"].isna().tolist() == [False, True, True, True]


def test_training_images_never_pass_for_another_cohort(study, model, archive, data):
    evaluation = model.evaluate(archive)
    summary, probabilities = evaluation.summary, model.predict(split_images(data, "test"))[CLASSES].to_numpy()
    pd.testing.assert_frame_equal(summary.drop("calibrated_ece"), study.evaluation("erm").summary, atol=1e-3)
    error = expected_calibration_error(data.labels("test"), probabilities)
    assert summary.loc["calibrated_ece", "value"] == pytest.approx(error, abs=1e-3)
    assert "trained or tuned" in evaluation.notes[0] and "in_set" not in evaluation.per_class
    mixed = np.concatenate([data.source.images, data.source.images[:, :, ::-1]])
    np.savez("mixed.npz", images=mixed, labels=np.tile(data.source.labels, 2), class_names=CLASSES)
    with pytest.raises(LtmedError, match="trained or tuned"):
        model.evaluate("mixed.npz")
    np.savez("training.npz", images=split_images(data, "train"), labels=data.labels("train"), class_names=CLASSES)
    with pytest.raises(LtmedError, match="About 100% of the cases"):
        model.evaluate("training.npz")
    assert "too good" in model.evaluate("training.npz", split="all").notes[0]


def test_a_multi_label_cohort(findings_study, findings):
    found = findings_study.model("erm").evaluate(findings, split="test").per_class.loc[findings.classes]
    expected = findings_study.per_class("erm")[["recall", "precision", "AP"]]
    np.testing.assert_allclose(found[["sensitivity", "ppv", "AP"]], expected, atol=1e-3)


def test_a_finding_that_the_cohort_never_shows_still_has_its_false_alarms(findings_study, cohort):
    model = findings_study.model("erm")
    columns = dict(zip(model.classes, [np.arange(80) % 2, np.arange(80) % 3 // 2, 0, 1], strict=True))
    found = model.evaluate("cohort", labels=cohort[["file"]].assign(**columns)).per_class
    alarms = model.predict("cohort")["prediction"].str.contains("$x$", regex=False)
    assert found.loc["$x$", "specificity"] == pytest.approx(100 * (1 - alarms.mean()))
