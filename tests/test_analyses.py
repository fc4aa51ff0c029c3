"""A study's comparison, analyses, exports and explorers."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, blobs

import ltmed
from ltmed import LtmedError
from ltmed.cli import main


def test_the_comparison_is_written_and_opens_the_report(study):
    table = pd.read_csv(study.folder / "comparison.csv")
    assert list(table.columns[:5]) == ["method", "avg", "low", "high", "tied_with_best"]
    assert table["method"].tolist() == list(study.ranking.index) and table["tied_with_best"][0]
    np.testing.assert_allclose(table["avg"], study.ranking["avg"], atol=1e-5)
    assert ((table["low"] < table["high"]) & table["avg"].between(table["low"], table["high"])).all()
    np.testing.assert_allclose(table["over_erm"].fillna(0), table["avg"] - study.ranking.loc["erm", "avg"], atol=1e-5)
    assert study.report.index(f"{study.winner} is the best method on validation") < study.report.index("<h2>")


@pytest.mark.parametrize("folds", [None, 2])
def test_intervals_count_patients_and_not_their_copies(folds):
    images, labels = blobs([40, 25, 15])
    np.savez("copies.npz", images=images.repeat(4, 0), labels=labels.repeat(4))
    study = ltmed.compare("copies.npz", "erm", 1, folds=folds, **TINY)
    record, rates = study.predictions("erm"), study.evaluation().per_class
    once = ltmed.compare_predictions(record["test_labels"][::4], {"erm": record["test_logits"][::4]})
    np.testing.assert_allclose(study.comparison[["avg", "low", "high"]], once[["avg", "low", "high"]])
    assert (rates["images"] == 4 * rates["patients"]).all() and len(study.shift()) == 15


def test_a_resorted_split_table_is_refused(study):
    shutil.copytree(study.folder, "moved")
    pd.read_csv("moved/split.csv")[::-1].to_csv("moved/split.csv", index=False)
    with pytest.raises(LtmedError, match="split.csv.*Restore it"):
        ltmed.load_study("moved").evaluation()


def test_checkpoints_and_norms_come_from_the_records(study):
    table, histories = study.checkpoints(), [study.history("erm", seed)["test_avg"] for seed in (0, 1)]
    np.testing.assert_allclose(table["chosen"], study.ranking["avg"])
    np.testing.assert_allclose(
        table.loc["erm", ["last", "oracle"]], np.mean([[one.iloc[-1], one.max()] for one in histories], 0)
    )
    np.testing.assert_allclose(study.weight_norms().loc["tau_norm", ["head_norm", "tail_norm"]], 1, atol=1e-5)


def test_calibration_learns_from_validation_alone(study):
    shutil.copytree(study.folder, "moved")
    moved, records = ltmed.load_study("moved"), study.records("erm", 0)
    moved.records = lambda *run: [records[0] | {"test_labels": records[0]["test_labels"][::-1]}]
    np.testing.assert_array_equal(*(one.probabilities("erm", 0)["calibrated"] for one in (study, moved)))


def test_where_to_collect_weighs_a_gain_by_its_group_and_its_price(study):
    curves = pd.DataFrame({"label": [0, 0, 1, 1], "images": [2, 8, 17.5, 70], "recall": [21.0, 61, 21, 61]})
    table = study.where_to_collect(curves)
    assert list(table.index) == ["<b>rare</b>", "common"]
    gain = 39 * (1 - 0.5**0.5) / 3
    np.testing.assert_allclose(table["avg_gain_per_100_images"], 100 * gain / study.training_counts[:2])
    assert study.learning_curves(classes=["common"])["images"].tolist() == [9, 18, 35, 70]


def test_studies_are_ranked_together(study, every):
    table = ltmed.rank_studies([study.folder, every])
    assert len(table) == 14 and table["mean_rank"].mean() == 7.5 and table["tied_with_best"].all()


def test_the_export_has_every_format_and_keeps_names_as_text(data):
    study = ltmed.compare(data, "erm,ncm", 1, **TINY)
    assert main(["report", str(study.folder), "--out", "paper"]) == 0
    tables = {suffix: Path(f"paper/tables/rates.{suffix}").read_text() for suffix in ("csv", "md", "tex")}
    assert "'=1+1" in tables["csv"] and r"\<b\>rare" in tables["md"] and r"\$x\_\$" in tables["tex"]
    assert Path("paper/figures/reliability.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse("paper/figures/counts.svg").getroot().tag.endswith("svg")
    with pytest.raises(LtmedError, match="not overwritten"):
        study.export(study.folder)


def test_a_class_may_share_its_name_with_a_tables_index():
    table = pd.DataFrame({"method": [50.0]}, pd.Index(["erm"], name="method"))
    assert ltmed.save_table(table, "scores.csv").read_text().split() == ["(method),method", "erm,50.0"]


def test_a_study_is_analysed_without_torch(study):
    calls = "study.verdict, study.shift(), study.calibration(), study.evaluation(), study.checkpoints(), repr(study)"
    code = f"import sys, ltmed; study = ltmed.load_study(sys.argv[1]); {calls}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, study.folder], check=True)


def test_a_slider_redraws_and_agrees_with_the_method(study):
    explorer = ltmed.explore_adjustment(study, seed=0)
    before, explorer.children[0].value = bytes(explorer.children[-1].value), 1.0
    labels, predictions = study.outcome("tau_norm", 0, "val")
    recalls = [100 * (predictions[labels == label] == label).mean() for label in range(4)]
    np.testing.assert_allclose(explorer.lines["adjusted"], recalls)
    assert bytes(explorer.set(adjustment=2).children[-1].value) != before


def test_a_click_opens_the_images_of_its_cell(study, data):
    mistakes = ltmed.explore_mistakes(study, data, "erm", 0)
    labels, predictions = study.outcome("erm", 0)
    names = data.table["image"].to_numpy()[data.positions("test")]
    buttons = [cell for cell in mistakes.children[0].children if hasattr(cell, "click")]
    for place, button in enumerate(buttons):
        expected = set(names[(labels == [1, 2, 3, 0][place // 4]) & (predictions == [1, 2, 3, 0][place % 4])])
        assert button.description == str(len(expected))
        if expected:
            button.click()
            assert set(mistakes.shown) <= expected and len(mistakes.shown) == min(6, len(expected))


def test_what_needs_one_label_says_so(findings_study):
    assert findings_study.comparison["low"].lt(findings_study.comparison["avg"]).all()
    for analysis in (findings_study.shift, findings_study.learning_curves, findings_study.ood):
        with pytest.raises(LtmedError, match="one label per image"):
            analysis()
