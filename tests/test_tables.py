"""Label tables as people save them."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import shared, write_images
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ltmed
from ltmed import LtmedError
from ltmed.cli import main

NAMES = [f"{number:03}" for number in range(30)]
CLEAN = pd.DataFrame({"image": NAMES, "patient": [f"p{n // 2}" for n in range(30)], "label": ["x", "None", "NA"] * 10})


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("scans"), [f"part{int(name) % 2}/{name}.png" for name in NAMES])


@pytest.fixture
def examine(scans):
    def examine(labels, **options):
        if isinstance(labels, str):
            Path("labels.csv").write_bytes(labels.encode())
        return ltmed.inspect(scans, labels="labels.csv" if isinstance(labels, str) else labels, **options).data

    return examine


def text(table=CLEAN, **options):
    return table.to_csv(**{"index": False} | options)


def labels_of(data):
    return data.split_table()["label"].tolist()


@pytest.mark.parametrize(
    "labels",
    [
        "\ufeff" + text(sep=";", lineterminator="\r\n"),
        "sep=;\n" + text(sep=";"),
        text(sep="\t", lineterminator="\r"),
        text(sep="|"),
        text(index=True, quoting=csv.QUOTE_ALL),
        text().replace(",", " , "),
        "Skin study, second export, final\n,,\n\n" + text().replace("\n", "\n\n") + "Total,,30\nSource: clinic\n",
        text(CLEAN[:10]) + text(CLEAN[10:]),
        "".join(f",{line},,\n" for line in text().splitlines()),
        text(CLEAN.set_axis(["FILE NAME", "Patient-ID", "Diagnosis"], axis=1).iloc[:, ::-1]),
        text(CLEAN.assign(image=[f"{name}.PNG" for name in NAMES])),
        text(CLEAN.assign(image=[f"D:\\old\\part{int(name) % 2}\\{name}.png" for name in NAMES])),
        text(CLEAN.assign(image=[f"dicom/{name}.dcm" for name in NAMES])),
        text(CLEAN.assign(image=[f'="{name}"' for name in NAMES])),
        text(CLEAN.assign(image=np.arange(30.0))),
        CLEAN,
        CLEAN.set_index("image").astype("category"),
    ],
)
def test_every_form_gives_the_clean_result(labels, examine):
    data, clean = examine(labels), examine(text())
    assert clean.classes == ["NA", "None", "x"] and labels_of(clean) == CLEAN["label"].tolist()
    pd.testing.assert_frame_equal(data.split_table(), clean.split_table())
    assert not [problem for problem in data.problems if problem.blocking]


def test_workbooks_and_parquet_give_the_clean_result(examine):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me", "first"])
    sheet = workbook.create_sheet("Labels")
    for row in [["Skin study"], [], list(CLEAN), *CLEAN.assign(image=range(30)).to_numpy().tolist()]:
        sheet.append(row)
    for row in range(4, 34, 2):
        sheet.merge_cells(f"B{row}:B{row + 1}")
    workbook.save("labels.xlsx")
    CLEAN.to_parquet("labels.parquet")
    for name in ("labels.xlsx", "labels.parquet"):
        pd.testing.assert_frame_equal(examine(Path(name)).split_table(), examine(CLEAN).split_table())
    workbook.copy_worksheet(sheet)
    workbook.save("labels.xlsx")
    with pytest.raises(LtmedError, match="'Labels', 'Labels Copy'.*one sheet"):
        examine(Path("labels.xlsx"))


@pytest.mark.parametrize("separator", [" ", ","])
def test_a_list_without_a_header_keeps_its_first_row(separator, examine):
    data = examine("".join(f"{name}.png{separator}{int(name) % 3 * 5}\n" for name in NAMES))
    assert data.classes == ["0", "5", "10"] and labels_of(data) == ["0", "5", "10"] * 10


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.from_regex(r'[a-z<=$é][a-z"\'/.<>=+$ é]{0,6}[a-z]', fullmatch=True),
        min_size=2,
        max_size=4,
        unique_by=lambda name: " ".join(name.split()),
    ),
    st.sampled_from(",;\t"),
)
def test_any_class_names_survive_a_file(examine, names, separator):
    labels = [names[row % len(names)] for row in range(30)]
    assert labels_of(examine(text(CLEAN.assign(label=labels), sep=separator))) == labels


def test_file_names_beat_row_numbers(examine):
    data = examine(CLEAN.rename(columns={"image": "ID"}).assign(xray=[f"{name}.png" for name in NAMES[::-1]]))
    assert [name[-7:-4] for name in data.table["image"]] == NAMES[::-1]


def test_rows_for_another_folder_and_a_first_row_without_a_file_are_reported(examine, scans):
    paths = [f"{'elsewhere' if int(name) > 27 else scans.name}/part{int(name) % 2}/{name}.png" for name in NAMES]
    assert "2 rows name a file that is not there" in repr(examine(CLEAN.assign(image=paths)))
    assert "'row 1: absent'" in repr(examine("absent,x\n" + text(CLEAN[["image", "label"]], header=False)))


def test_grades_and_split_flags(examine):
    data = examine(CLEAN.assign(label=["1", "1.0", "2.5"] * 10, is_test=[0] * 24 + [1] * 6))
    assert data.classes == ["1", "2.5"] and data.positions("test").tolist() == list(range(24, 30))
    assert examine(CLEAN.assign(label=["mass", "edema", "mass edema"] * 10), task="multi-label").classes == [
        "edema",
        "mass",
    ]


def test_007_and_7_are_two_images(tmp_path):
    root = write_images(tmp_path / "scans", ["007.png", "7.png", "08.png"])
    found = ltmed.inspect(root, labels=pd.DataFrame({"id": ["7", "007", "08", "8"], "label": list("abcd")}))
    assert found.data.split_table()[["image", "label"]].to_numpy().tolist() == [
        ["7.png", "a"],
        ["007.png", "b"],
        ["08.png", "c"],
    ]
    assert "'row 4: 8'" in repr(found)


def test_a_blank_label_is_reported_and_spellings_merge(examine):
    labels = ["", "MELANOMA.", "melanoma ", *["Melanoma", "None", "NA"] * 9]
    data = examine(text(CLEAN.assign(label=labels)))
    assert data.classes == ["Melanoma", "NA", "None"] and len(data.table) == 29
    assert "1 rows have no label, and are left out. See 'row 2: 000'" in repr(data)
    assert "'Melanoma', 'MELANOMA.', 'melanoma' are read as one class" in repr(data)


def test_every_fault_is_reported_at_once_and_nothing_goes_without_consent(tmp_path, capsys):
    root = write_images(tmp_path / "scans", [f"{name}.png" for name in [*NAMES, "a", "spare", "x/twin", "y/twin"]])
    (root / "001.png").write_text("not an image")
    (root / "002.png").write_bytes((root / "003.png").read_bytes())
    extra = "a,p0,x\nb.png,p1,x\ntwin,p1,x\n004,p2,x\n005,p2,NA\n"
    Path("labels.csv").write_text(text() + extra)
    assert main(["inspect", "scans", "--labels", "labels.csv", "--json", "--out", "page.html"]) == 0
    found = json.loads(capsys.readouterr().out)
    listed = {tuple(detail["images"]): detail["blocking"] for detail in found["details"] if detail["images"]}
    assert listed == {
        ("001.png (it is not a JPEG, PNG, TIFF, BMP, WebP or DICOM file)",): True,
        ("row 33: b.png",): True,
        ("row 34: twin",): True,
        ("row 6: 004", "row 35: 004"): True,
        ("row 36: 005",): False,
        ("spare.png", "x/twin.png", "y/twin.png"): False,
        ("002.png", "003.png"): False,
    }
    assert Path("page.html").read_text().count("<img") == 3
    assert main(["compare", "scans", "--labels", "labels.csv"]) == 2 and "--drop-unusable" in capsys.readouterr().err
    data = ltmed.load_data(root, labels="labels.csv", drop_unusable=True)
    assert set(data.table["image"]) == {f"{name}.png" for name in [*NAMES, "a"]} - {"001.png", "004.png"}
    assert "b.png" not in " ".join(data.remarks(0))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (text(CLEAN.rename(columns={"label": "kind"}).assign(stage=list("ab") * 15)), {}, "from: 'kind', 'stage'"),
        (text(CLEAN.rename(columns={"label": "kind"}).assign(a=1, b=[0, 1] * 15)), {}, "from: 'kind', 'a,b'"),
        (text(pd.concat([CLEAN, CLEAN["label"]], axis=1)), {}, r"'label \(column 3\)', 'label \(column 4\)'"),
        (text(CLEAN.assign(file=NAMES[::-1])), {}, "'image', 'file' all seem to name images.*--image-column"),
        (text(CLEAN.assign(image="nowhere")), {}, "No column names an image.*'part0/000.png'"),
        (text(), {"label_column": "lable"}, "Did you mean 'label'"),
        (text(), {"label_column": "label,patient"}, "Row 3 has 'None' in 'label'"),
        (text(CLEAN.assign(split=["train", "holdout"] * 15)), {}, "Row 3 has 'holdout'.*--split-column none"),
        (text(CLEAN.assign(label=["a", "a, b", "c"] * 10)), {}, "one class or several.*--task"),
        (text() + "000,p0,mild, diffuse\n", {}, "row 32 has more cells"),
        (text() + '000,p0,"mild\n', {}, "row 32 has a stray quotation mark"),
        (text(CLEAN.drop(columns="label").assign(a=[0, 1] * 15, b=["l", *"0" * 29])), {}, "Row 2 has 'l' in 'b'"),
        (text(CLEAN.rename(columns={"image": "No"}).assign(file="IMG_7.png")), {}, "'No', 'file' all seem"),
        (text(CLEAN.rename(columns={"image": "ID"}).assign(xray=NAMES[::-1])), {}, "'ID', 'xray' all seem"),
        (
            text(CLEAN.rename(columns={"label": "pathology"}).assign(level=["L4", "L5"] * 15)),
            {},
            "'pathology', 'level'",
        ),
        (text(CLEAN.assign(label=["a; left", *"ab" * 14, "a"])), {}, "Row 2 has 'a; left'.*--task"),
        (
            text(CLEAN[["image"]].assign(a=["", *["x"] * 14, *[""] * 15], b=[""] * 15 + ["x"] * 15)),
            {},
            "Row 2 has no class",
        ),
        (text(CLEAN.assign(label=["mass", "edema", "mass edema"] * 10)), {}, "one class or several"),
        ("", {}, "No column names an image"),
        ("image,label\n", {}, "No column names an image"),
    ],
)
def test_an_ambiguous_or_broken_table_names_the_cause(labels, options, message, examine):
    with pytest.raises(LtmedError, match=message):
        examine(labels, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,label\n000,невус".encode("cp1251"), "not UTF-8"),
        ("a.csv", "image,label".encode("utf-16-le"), "not UTF-8"),
        ("a.xlsx", b"text", "Cannot read the table"),
        ("a.parquet", b"text", "Cannot read the table"),
    ],
)
def test_an_unreadable_table_is_one_message(name, content, message, examine):
    Path(name).write_bytes(content)
    with pytest.raises(LtmedError, match=message):
        examine(Path(name))


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "1|2", "2", ""],
        ["1", "2; 1", "2", ""],
        ["1", "1,2", "2", ""],
        ["1", "1 2", "2", ""],
        ["['1']", "[1, 2]", "[2]", "[]"],
        [[1], [1, 2], [2], []],
    ],
)
def test_delimited_labels(cells, examine):
    data = examine(CLEAN[:28].assign(label=cells * 7))
    assert data.classes == ["1", "2"] and data.source.findings.tolist() == [[1, 0], [1, 1], [0, 1], [0, 0]] * 7


def test_a_comma_inside_a_name_is_no_delimiter_and_rows_can_add_up(examine):
    assert examine(CLEAN.assign(label=["normal, benign", "malignant"] * 15)).classes == ["malignant", "normal, benign"]
    data = examine(pd.concat([CLEAN, CLEAN[:1].assign(label="NA")]), task="multi-label")
    assert labels_of(data)[:3] == ["NA|x", "None", "NA"] and len(data.table) == 30


def test_a_blank_beside_no_finding_is_not_taken_for_health(examine):
    assert len(examine(CLEAN.assign(label=["No Finding", "a|b", ""] * 10)).table) == 20


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.0", "0.0", "-1.0", ""], {}, [1, 0, -1, 0]),
        (["1", "0", "-1", ""], {"uncertain": "present", "blank": "unknown"}, [1, 0, 1, -1]),
        (["1", "0", "0", ""], {}, [1, 0, 0, -1]),
        (["x", "", "", ""], {}, [1, 0, 0, 0]),
        (["1", "-1", "-1", "-1"], {}, [1, 0, 0, 0]),
        (["Yes", "FALSE", "NA", "1,0"], {}, [1, 0, -1, 1]),
        (["1.0E+00", "\uff10", "\u22121", "+1"], {}, [1, 0, -1, 1]),
    ],
)
def test_the_policy_for_blanks_and_minus_one(cells, options, expected, examine):
    data = examine(text(CLEAN[:28].drop(columns="label").assign(Sex=[0, 1] * 14, Edema=cells * 7, Mass="1")), **options)
    assert data.classes == ["Edema", "Mass"] and data.source.findings[:4, 0].tolist() == expected


def test_one_column_with_minus_one_is_two_classes_and_says_so(examine):
    data = examine(text(CLEAN[:28].drop(columns="label").assign(Edema=["1", "0", "-1", ""] * 7)))
    assert data.classes == ["0", "1"] and labels_of(data) == ["1", "0", "0"] * 7
    assert "7 cells of -1 count as unknown" in repr(data) and "7 blank cells count as absent" in repr(data)


def test_one_hot_columns_are_one_label_per_image(examine):
    data = examine(pd.get_dummies(CLEAN, columns=["label"], prefix="", prefix_sep="").assign(UNK=0.0))
    assert data.task == "single-label" and labels_of(data) == CLEAN["label"].tolist() and "'UNK'" in repr(data)


def test_a_split_column_is_kept_unless_it_leaks(examine, scans):
    table = CLEAN.assign(usage=["Training"] * 18 + ["valid"] * 6 + ["TEST"] * 6)
    assert examine(table).table["split"].tolist() == ["train"] * 18 + ["val"] * 6 + ["test"] * 6
    table.loc[[0, 1, 18], "patient"] = "p14"
    with pytest.raises(LtmedError, match="2 of 6 test and 1 of 6 validation images.* 3 images overlap.*--drop-overlap"):
        ltmed.load_data(scans, labels=table)
    assert sorted(set(range(30)) - set(ltmed.load_data(scans, labels=table, drop_overlap=True).table.index)) == [
        0,
        1,
        18,
    ]


def test_a_studys_split_file_and_a_frame_of_paths_load_again(examine, scans):
    data = examine(CLEAN.assign(label=["=1+1", "b", "c"] * 10))
    assert examine(ltmed.files.csv_text(data.split_table())).fingerprint() == data.fingerprint()
    paths = data.split_table().assign(image=data.source.images)
    assert ltmed.load_data(paths).fingerprint() == data.fingerprint()


def test_table_options_without_a_table_are_refused(archive):
    with pytest.raises(LtmedError, match="group_column describes a label table"):
        ltmed.load_data(archive, group_column="patient")


@pytest.mark.parametrize(
    ("name", "file", "options", "key", "counts"),
    [
        ("ham10000", "metadata.csv", {}, ("image_id", "lesion_id"), {"nv": 6705, "df": 115}),
        ("nih_cxr_1000", "labels.csv", {}, ("Image Index", "Patient ID"), {"No Finding": 499, "Hernia": 9}),
        (
            "odir5k",
            "labels.csv",
            {"label_column": "N,D,G,C,A,H,M,O"},
            ("filename", "patient_id"),
            {"D": 2123, "H": 203},
        ),
    ],
)
def test_real_tables_are_split_by_patient(name, file, options, key, counts):
    folder = shared(f"data/{name}")
    found = ltmed.inspect(folder / "images", labels=folder / file, **options)
    assert found.verdict() == "Training can start." and counts.items() <= found.as_json()["classes"].items()
    published = pd.read_csv(folder / file)
    assert [Path(image).stem for image in found.data.table["image"]] == [
        Path(image).stem for image in published[key[0]]
    ]
    assert found.data.table.groupby(published[key[1]])["split"].nunique().max() == 1
