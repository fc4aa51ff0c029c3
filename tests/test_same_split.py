"""The same data gives the same split under any version, and a stored study keeps its own."""

import hashlib
import json
import math
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import REPOSITORY, TINY, blobs, write_folder
from hypothesis import given
from hypothesis import strategies as st

import ltmed
from ltmed import LtmedError
from ltmed.data import arrange
from ltmed.data.longtail import cut_long_tail, exponential_quotas
from ltmed.data.splits import assign_splits

pytestmark = pytest.mark.usefixtures("without_report_page")

# Made without a random generator, so that only the split can change these hashes.
NUMBERS = np.arange(3000)
PATIENTS = NUMBERS * 7919 % 4001 // 3
LABELS = np.searchsorted([600, 850, 950, 985], PATIENTS * 31 % 1000, "right")
FINDINGS = np.column_stack([PATIENTS % step == 1 for step in (2, 5, 17, 61)]).astype(np.int8)


def digest(values):
    return hashlib.sha256(" ".join(map(str, values.tolist())).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("decide", "expected"),
    [
        (lambda: assign_splits(LABELS, NUMBERS), "42a273540327"),
        (lambda: assign_splits(LABELS, PATIENTS), "ab3854501ee0"),
        (lambda: assign_splits(FINDINGS, PATIENTS), "3019ac1fd5ad"),
        (lambda: assign_splits(LABELS, PATIENTS, dict.fromkeys(range(1, 6), 1)), "2235a2f2fc2e"),
        (lambda: cut_long_tail(LABELS, 100), "e424f296abdc"),
    ],
    ids=["images", "patients", "findings", "folds", "cut"],
)
def test_splits_folds_and_cuts_are_pinned(decide, expected):
    assert digest(decide()) == expected


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=1, max_size=90), st.integers(2, 10**20))
def test_only_the_ratio_of_the_shares_counts(images, factor):
    labels, groups = np.array(images).T
    scaled = {"train": 7 * factor, "test": 2 * factor, "val": factor}
    assert assign_splits(labels, groups, scaled).tolist() == assign_splits(labels, groups).tolist()


@given(st.integers(1, 10**6), st.integers(1, 12), st.integers(2, 6))
def test_a_quota_rounds_as_the_exact_number_does(largest, step, classes):
    exact = [Fraction(largest, step**rank) for rank in range(classes)]
    for rounding in (round, math.floor):
        found = exponential_quotas(largest, classes, step ** (classes - 1), rounding)
        assert found.tolist() == [max(1, rounding(quota)) for quota in exact]


def sides(folder):
    return pd.read_csv(Path(folder, "split.csv")).drop(columns="group")


@pytest.fixture
def as_another_release(monkeypatch):
    """Run a study with a rule that draws another split."""

    def reversed_rule(labels, groups, shares):
        return assign_splits(labels, -groups, shares)

    def compare(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(arrange, "assign_splits", reversed_rule)
            return ltmed.compare(*arguments, **options, **TINY)

    return compare


@pytest.mark.parametrize("options", [{"out": "study"}, {}, {"ratio": 10, "unlabelled": "leftover"}, {"folds": 2}])
def test_an_extended_study_keeps_its_split(options, as_another_release):
    root = write_folder(Path("scans"), {"=common": 40, "rare": 20})
    first = as_another_release(root, "erm", 1, **options)
    before, logits = sides(first.folder), first.predictions("erm")["test_logits"]
    extended = ltmed.compare(root, "erm,ncm", 1, **options, **TINY)
    assert extended.folder == first.folder and sides(first.folder).equals(before)
    assert np.array_equal(extended.predictions("erm")["test_logits"], logits)
    assert not sides(ltmed.compare(root, "erm", 1, **options | {"out": "new"}, **TINY).folder).equals(before)


def test_a_study_of_the_last_release_is_extended_on_its_own_split(data):
    released = ltmed.load_study(shutil.copytree(REPOSITORY / "tests/stored/version-3", "study"))
    before, results = sides("study"), released.results
    assert before["split"].tolist() != data.table["split"].tolist()
    ltmed.compare(data, "erm,crt,ncm", 1, out="study", **TINY)
    assert sides("study").equals(before) and ltmed.load_study("study/earlier-1").results.equals(results)


def test_an_analysis_finds_the_studys_split_in_freshly_loaded_data(archive, as_another_release):
    study = as_another_release(archive, "erm", 1)
    assert study.own_data(ltmed.load_data(archive)).table["split"].tolist() == sides(study.folder)["split"].tolist()


@pytest.mark.parametrize(("first", "second", "message"), [("none", "id", "on two sides"), ("id", "none", "other")])
def test_a_stored_split_never_overrules_another_grouping(first, second, message):
    root = write_folder(Path("scans"), {"a": 40, "b": 20})
    names = sorted(f"{path.parent.name}/{path.name}" for path in root.glob("*/*"))
    table = pd.DataFrame({"image": names, "label": [name[0] for name in names], "id": np.arange(60) // 4})
    for column in (first, second):
        study = ltmed.compare(root, "erm", 1, labels=table, group_column=column, **TINY)
    assert study.folder.name == "scans-2"
    with pytest.raises(LtmedError, match=message):
        ltmed.compare(root, "erm", 1, labels=table, group_column=second, out="ltmed-studies/scans", **TINY)


def test_a_stored_split_never_overrules_a_given_one():
    images, labels = blobs([40, 20])
    table = pd.DataFrame({"image": [f"{'ab'[label]}/{row}.png" for row, label in enumerate(labels)], "label": labels})
    root = write_folder(Path("scans"), {"a": 40, "b": 20})
    ltmed.compare(root, "erm", 1, labels=table, out="study", **TINY)
    table["split"] = np.where(np.arange(len(images)) % 3, "train", "test")
    with pytest.raises(LtmedError, match="other images, labels, split"):
        ltmed.compare(root, "erm", 1, labels=table, out="study", **TINY)


def test_under_another_torch_the_study_trains_again_and_loses_nothing(archive, as_another_release, capsys):
    first = as_another_release(archive, "erm", 1, out="study")
    before, results = sides("study"), first.results
    Path("study/study.json").write_text(json.dumps(first.about | {"torch_version": "2.5.0"}))
    ltmed.compare(archive, "erm,ncm", 1, out="study", **TINY)
    assert "torch has changed from 2.5.0 to" in capsys.readouterr().err
    assert sides("study").equals(before)
    earlier = ltmed.load_study("study/earlier-1")
    assert earlier.results.equals(results) and earlier.model().classes == first.classes
