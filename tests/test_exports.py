"""Cells that are no label, and tables as annotation tools and publishers write them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, write_folder, write_images
from hypothesis import given
from hypothesis import strategies as st

import ltmed
from ltmed import LtmedError
from ltmed.data.load import examine_data
from ltmed.data.non_labels import placeholders, remarks
from ltmed.data.tables.sheets import read_sheets

NAMES = [f"scan ({number}).png" for number in range(40)]
COMMON = ["cyst", "polyp", "cyst"] * 12


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("scans"), NAMES)


@pytest.fixture
def examine(scans):
    def examine(columns, **options):
        pd.DataFrame({"image": NAMES} | columns).to_csv("labels.csv", index=False)
        return examine_data(scans, "labels.csv", **options)

    return examine


def labels_of(data):
    return data.split_table()["label"].tolist()


def blocking(data):
    return [list(problem.images) for problem in data.problems if problem.blocking]


@pytest.mark.parametrize("cell", ["?", "???", "-", "N/A", "n.a.", "#N/A", "(blank)", "Unknown", "not_labelled", "TBD"])
def test_a_placeholder_is_a_missing_label(cell, examine):
    data = examine({"dx": [*COMMON, "None", "NA", "rare", cell]})
    assert data.classes == ["cyst", "NA", "None", "polyp", "rare"] and len(data.table) == 39 and not blocking(data)
    assert [problem.images for problem in data.problems if "placeholder" in problem.message] == [[f"row 41: {cell}"]]
    assert "have no label" not in repr(data)


def test_the_other_labels_decide_about_na_and_a_dash(examine):
    assert examine({"grade": ["0.0", "1.0", "NA", "?"] * 10}).classes == ["0", "1"]
    assert examine({"stain": ["-", "+", "++", "?"] * 10}).classes == ["+", "++", "-"]


def test_odd_cells_do_not_change_how_the_others_are_read(examine):
    assert labels_of(examine({"edema": ["1", "0", "-1", "-"] * 10})) == ["1", "0"] * 10
    data = examine({"dx": ["a b", "a", "b"] * 13 + ["do not use"]}, task="multi-label")
    assert data.classes == ["a", "b"] and blocking(data) == [["row 41: do not use"]]
    with pytest.raises(LtmedError, match="no usable image. 40 rows have none of the classes"):
        examine({"a": "", "b": ""}, label_column="a,b", task="single-label")


def test_a_placeholder_among_findings_is_not_health(examine):
    data = examine({"dx": ["a|b", "a", "n/a", "b|?", ""] * 8})
    assert data.classes == ["a", "b"] and data.source.findings.tolist() == [[1, 1], [1, 0], [-1, 1], [0, 0]] * 8


def test_a_column_of_notes_is_no_finding(examine):
    assert examine({"a": [0, 1] * 20, "b": [1, 1, 0, 0] * 10, "letter": ["n/a", ""] * 20}).source.labels.shape == (
        40,
        2,
    )
    for note in ("pending", "checked"):
        assert labels_of(examine({"a": [0, 1] * 20, "b": [1, 0] * 20, "letter": note})) == ["b", "a"] * 20


def test_a_placeholder_does_not_contradict_a_label(examine):
    data = examine({"image": NAMES * 2, "dx": ["?"] * 40 + ["a", "b"] * 20})
    assert labels_of(data) == ["a", "b"] * 20 and not blocking(data)


@pytest.mark.parametrize(
    "remark",
    [
        "cyst?",
        "polyp, but ask Jo",
        "cyst; see letter",
        "photo is blurred",
        "MRN 4471",
        "4471902",
        "Termin 3.4.2021",
        "cyst\nleft side",
        "<b>cyst</b>&nbsp;",
    ],
)
def test_a_remark_is_refused_with_its_row_and_reaches_no_report(remark, examine):
    columns = {"dx": [*COMMON, "cyst", remark, "cyst", "polyp"]}
    assert blocking(examine(columns)) == [[f"row 39: {remark}"]]
    data = examine(columns, drop_unusable=True)
    assert data.classes == ["cyst", "polyp"] and len(data.table) == 39 and remark not in " ".join(data.remarks(0))


def test_rare_and_long_diagnoses_are_classes():
    names = [
        "Acute myeloid leukaemia with t(8;21)(q22;q22.1)",
        "Metastatic carcinoma of unknown primary site, not otherwise specified",
        "High-grade B-cell lymphoma with MYC and BCL2 and/or BCL6 rearrangements",
        "Call-Exner bodies",
        "Noonan syndrome (OMIM 163950)",
        "8720/3 melanoma, NOS",
        "suspected glaucoma",
        "no DR",
        "Chiari I",
        "missing tooth",
        "unclassified",
        "other",
    ]
    assert not remarks(Counter(names) + Counter(normal=500)) and not placeholders(names)
    assert not remarks(Counter({"normal": 70, "needs review": 30}))
    assert not remarks(Counter({"naevus 400096001": 99, "melanoma 372244006": 1}))


def test_many_record_numbers_are_still_no_classes():
    numbers = {f"Akte {4471900 + number}" for number in range(20)}
    assert remarks(Counter(numbers) + Counter(cyst=50, polyp=30)) == numbers


def test_a_real_class_can_be_kept(examine):
    columns = {"dx": [*COMMON, "Unknown", "?", "check valve", "cyst"]}
    assert "--keep-labels" in repr(examine(columns))
    data = examine(columns, keep_labels="unknown, check valve")
    assert data.classes == ["check valve", "cyst", "polyp", "Unknown"] and len(data.table) == 39 and not blocking(data)
    assert len(examine(columns, hold_out="unknown").held_out.table) == 1
    data = examine({"dx": [*COMMON, "cyst|check valve", *["cyst"] * 3]}, keep_labels="check valve", task="multi-label")
    assert labels_of(data)[36] == "check valve|cyst"


def test_a_model_with_a_kept_class_is_scored_on_it():
    root = write_folder(Path("sorted"), {"cyst": 20, "unknown": 20})
    study = ltmed.compare(root, "erm", keep_labels="unknown", seeds=1, out="study", **TINY | {"epochs": 1})
    scores = study.model("erm").evaluate(root, split="all").per_class
    assert sorted(scores.index) == ["cyst", "unknown"]


def test_a_folder_or_a_column_for_a_placeholder_is_no_class(examine):
    folders = ["_unlabelled", "cyst", "cyst", "polyp", "unknown"] * 8
    root = write_images(Path("sorted"), map("/".join, zip(folders, NAMES, strict=True)))
    data = ltmed.load_data(root, unlabelled="sorted/_unlabelled")
    assert data.classes == ["cyst", "polyp"] and labels_of(data) == ["cyst"] * 16 + ["polyp"] * 8
    assert "16 labels are placeholders" in repr(data) and len(data.unlabelled.table) == 8
    assert examine_data(root, keep_labels="unknown").classes == ["cyst", "polyp", "unknown"]
    columns = pd.get_dummies(["a", "Unlabeled", "b", "a"] * 10).to_dict("list")
    assert labels_of(examine(columns)) == ["a", "b", "a"] * 10
    assert len(examine(columns, label_column="a,b,Unlabeled").classes) == 3
    assert labels_of(examine(columns | {"c": [1, 0, 0, 0] * 10})) == ["a|c", "b", "a"] * 10


@pytest.mark.parametrize(
    "address",
    ["/data/upload/7/{0:08x}-scan_{0}.png", "/data/local-files/?d=eyes/scan%20({0}).png", "s3://b/scan ({0}).png"],
)
def test_label_studio_names_find_the_users_files(address, examine):
    columns = {"annotation_id": range(40), "annotator": [1, 2, 3, 4, 5] * 8, "wound": ["a", "b"] * 20}
    columns |= {"created_at": [f"2025-01-01T10:{minute:02}Z" for minute in range(40)], "lead_time": np.arange(40) / 3}
    data = examine(columns | {"image": [address.format(number) for number in range(40)]})
    assert data.table["image"].tolist() == NAMES and labels_of(data) == ["a", "b"] * 20
    assert data.table["group"].is_unique


def test_label_studio_choices(examine):
    cells = ["mass, large", json.dumps({"choices": ["mass, large", "ödem"]}), "ödem", '{"choices": ["ödem"]}'] * 10
    for task in (None, "multi-label"):
        assert labels_of(examine({"choice": cells}, task=task))[:4] == [
            "mass, large",
            "mass, large|ödem",
            *["ödem"] * 2,
        ]
    with pytest.raises(LtmedError, match="Row 3 has several classes"):
        examine({"choice": cells}, task="single-label")
    with pytest.raises(LtmedError, match="Row 2 has JSON without choices"):
        examine({"choice": ['[{"rating": 3}]', *cells[1:]]})


@pytest.mark.parametrize(
    ("record", "state", "boxes", "classes"),
    [
        ("Record ID", "Complete?", {"Signs (choice=a, b)": "Checked", "Signs (choice=Fluid)": "Checked"}, None),
        ("Record ID", "Complete?", {"Signs (choice=a, b)": "a, b", "Signs (choice=Fluid)": "Fluid"}, None),
        ("record_id", "exam_complete", {"signs___1": "1", "signs___2": "1"}, ["signs___1", "signs___2"]),
    ],
)
def test_redcap_check_boxes(record, state, boxes, classes, examine):
    truth = np.array([[1, 0], [1, 1], [0, 0], [0, 1]] * 10)
    off = {"Checked": "Unchecked", "1": "0"}
    columns = {name: np.where(truth[:, box], on, off.get(on, "")) for box, (name, on) in enumerate(boxes.items())}
    columns |= {record: np.arange(40) // 2 + 100, state: [0, 1] * 20}
    data = examine(columns)
    assert data.classes == (classes or ["a, b", "Fluid"]) and np.array_equal(data.source.findings, truth)
    assert data.table["group"].nunique() == 20
    columns["Drugs (choice=Statin)"] = "Checked"
    with pytest.raises(LtmedError, match="--label-column from: '[Ss]igns', 'Drugs'"):
        examine(columns)
    assert np.array_equal(examine(columns, label_column="signs").source.findings, truth)


def test_a_table_in_each_split_folder():
    given = {"train": list("abc") * 4, "test": list("ba"), "valid": list("cab")}
    root = write_images(Path("set"), [f"{split}/{n}.png" for split in given for n in range(len(given[split]))])
    for split, labels in given.items():
        table = pd.get_dummies(labels, dtype=int).assign(filename=[f"{n}.png" for n in range(len(labels))])
        table.to_csv(root / split / "_classes.csv", index=False)
    for data in (ltmed.load_data(root), ltmed.load_data(root, labels="set/train/_classes.csv")):
        assert labels_of(data) == [*given["train"], *given["test"], *given["valid"]]
        assert data.table["split"].tolist() == ["train"] * 12 + ["test"] * 2 + ["val"] * 3
    (root / "valid/1.png").unlink()
    assert blocking(examine_data(root)) == [["row 3 of valid/_classes.csv: valid/1.png"]]
    assert labels_of(examine_data(root / "train", "set/train/_classes.csv")) == given["train"]


def test_tables_in_split_folders_may_name_images_elsewhere():
    root = write_images(Path("set"), [f"images/{name}" for name in NAMES[:4]])
    for split, rows in [("train", slice(0, 2)), ("test", slice(2, 4))]:
        (root / split).mkdir()
        pd.DataFrame({"image": NAMES[rows], "dx": ["a", "b"]}).to_csv(root / split / f"{split}.csv", index=False)
    data = examine_data(root, "set/train/train.csv")
    assert labels_of(data) == ["a", "b"] * 2 and data.source.table["split"].tolist() == ["train"] * 2 + ["test"] * 2


def test_class_folders_come_before_a_table_beside_them():
    root = write_images(Path("set"), [f"train/{name}/{name}{n}.png" for name in "ab" for n in range(5)])
    (root / "train/sizes.csv").write_text("image,width\na0.png,8\n")
    assert labels_of(ltmed.load_data(root)) == ["a"] * 5 + ["b"] * 5


@pytest.mark.parametrize("reader", ["rad_id", "doc_id"])
def test_boxes_of_several_readers_add_up_and_tie_no_images(reader, examine):
    marks = [["No finding"] * 3, ["mass", "mass", "No finding"], ["mass", "edema", "edema"], ["edema"] * 3] * 10
    readers = [f"R{(image + step) % 7}" for image in range(40) for step in ([0, 0, 1] if image % 4 == 2 else range(3))]
    data = examine({"image": np.repeat(NAMES, 3), "class": np.ravel(marks), reader: readers, "x_min": 1, "y_min": 2})
    assert labels_of(data) == ["No finding", "mass", "edema|mass", "edema"] * 10
    assert data.table["group"].is_unique and not blocking(data) and "--group-column" not in repr(data)


def test_readers_who_differ_have_two_readings(examine):
    columns = {"image": np.repeat(NAMES, 3), "grader": ["Al", "Bo", "Cy"] * 40, "grade": list("aabbabbbb" * 13 + "abc")}
    with pytest.raises(LtmedError, match="differ on 27 images.*single-label.*most readers.*multi-label.*any reader"):
        examine(columns)
    data = examine(columns, task="single-label")
    assert labels_of(data) == list("abb" * 13) and blocking(data)[0] == [
        f"row {n}: {NAMES[39]}" for n in (119, 120, 121)
    ]


def test_a_class_without_a_column_loses_no_image_unasked(examine):
    columns = {"a": [1, 0, 0, 0] * 10, "b": [0, 1, 0, 0] * 10}
    assert labels_of(examine(columns, task="single-label")) == ["a", "b", "none of these", "none of these"] * 10
    assert len((data := examine(columns)).table) == 40 and "--task single-label" in repr(data)
    ticked = {name: ["x" * cell for cell in cells] for name, cells in columns.items()}
    assert [len(rows) for rows in blocking(examine(ticked, task="single-label"))] == [20]
    assert blocking(examine({"a": [0] + [1, 0, 0] * 13, "b": [0] + [0, 1, 1] * 13}, task="single-label")) == [["row 2"]]


def test_chexpert_in_its_batch_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LTMED_DATA", str(tmp_path))
    tails = [f"patient{n // 2:05}/study{n % 2 + 1}/view1_frontal.jpg" for n in range(36)]
    first = "CheXpert-v1.0 batch 1 (validate & csv)"
    folders = [f"CheXpert-v1.0 batch {n // 10 + 2} (train {n // 10 + 1})" for n in range(30)] + [f"{first}/valid"] * 6
    files = list(map("/".join, zip(folders, tails, strict=True)))
    root = write_images(tmp_path / "download", files)
    paths = [f"CheXpert-v1.0/{'train' if n < 30 else 'valid'}/{tail}" for n, tail in enumerate(tails)]
    table = pd.DataFrame({"Path": paths, "No Finding": [1, 0, 0] * 12, "Support Devices": [0, 1] * 18})
    table[:30].to_csv(root / first / "train.csv", index=False)
    table[30:].to_csv(root / first / "valid.csv", index=False)
    assert ltmed.load_data(root, labels=root / first / "train.csv").table["image"].tolist() == files[:30]
    write_images(root / "another copy", tails)
    data = ltmed.load_data("chexpert")
    assert data.table["image"].tolist() == files and np.array_equal(data.source.findings, table.iloc[:, 1:])
    assert data.positions("test").tolist() == list(range(30, 36))
    assert data.table.groupby(np.arange(36) // 2)["split"].nunique().max() == 1
    shutil.rmtree(root / folders[0])
    assert len(blocking(examine_data("chexpert"))[0]) == 10


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_must_be_unpacked(kind, scans):
    packed = shutil.make_archive("scans", kind, scans)
    for data, labels in [(packed, None), (packed, "labels.csv"), (scans, packed)]:
        with pytest.raises(LtmedError, match="unpack it first"):
            examine_data(data, labels)


@given(
    st.lists(st.from_regex(r"[a-zA-Z][éÖæñ°µ\u2013\u2019]{0,2}[a-zA-Z]", fullmatch=True), min_size=1, max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_short_file_keeps_its_letters_in_each_encoding(tmp_path_factory, labels, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_text("image;label\n" + "".join(f"a.png;{label}x\n" for label in labels), encoding)
    assert read_sheets(path)[""]["label"].tolist() == [f"{label}x" for label in labels]


def test_a_windows_file_is_noted(scans):
    pd.DataFrame({"image": NAMES, "dx": ["nævus", "Ödem"] * 20}).to_csv("a.csv", index=False, encoding="cp1252")
    data = ltmed.load_data(scans, labels="a.csv")
    assert data.classes == ["nævus", "Ödem"] and "Windows-1252" in repr(data)
