"""Masks, nested copies, and patients that only folders or file names tell."""

import shutil
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ltmed
from ltmed import LtmedError
from ltmed.data.dataset import Source
from ltmed.data.names import join_by_names

ROOT = Path("scans")
KINDS = ["cyst", "cyst", "tumour"]


def kind(number):
    return KINDS[number % 3]


def groups_by_name(names, labels, splits="", pattern=None):
    codes, classes = pd.factorize(pd.Series(labels))
    table = pd.DataFrame({"image": names, "split": splits, "subject": None}, dtype=object).assign(label=codes)
    subjects = join_by_names(Source("scans", list(classes), table, []), pattern).table["subject"]
    return list(range(len(names))) if subjects.isna().all() else pd.factorize(subjects)[0].tolist()


@pytest.mark.parametrize(
    "name",
    [
        lambda patient, shot: f"{patient}_{['left', 'right', 'left copy'][shot]}.jpg",
        lambda patient, shot: f"{['OD', 'OS', 'OD-flipped'][shot]}-{patient}.jpg",
        lambda patient, shot: f"{patient}{'LRL'[shot]}.{['png', 'png', 'tif'][shot]}",
        lambda patient, shot: f"{patient:08}_{shot:03}.png",
        lambda patient, shot: f"{kind(patient).upper()}-{9000 + patient}-{shot}.jpeg",
        lambda patient, shot: f"SCAN2-IM-{patient:04}-{shot}.jpeg",
        lambda patient, shot: f"IMG_20240301_1015{patient:02}_jpg.rf.{7 * shot + patient:x}.jpg",
        lambda patient, shot: f"{3 * patient + shot:05}_P{patient:03}.png",
        lambda patient, shot: f"{patient}_idx5_x{50 * shot}_y1.png",
    ],
)
def test_a_patients_images_are_found_by_their_names(name):
    rows = [(f"{kind(patient)}/{name(patient, shot)}", kind(patient)) for patient in range(30) for shot in range(3)]
    assert groups_by_name(*zip(*rows, strict=True)) == np.repeat(range(30), 3).tolist()


def test_a_patient_with_two_diagnoses_is_one_group():
    rows = [(f"{kind(patient)}-{patient}-{shot}.png", kind(patient)) for patient in range(30) for shot in range(2)]
    groups = groups_by_name(*zip(*rows, ("tumour-0-5.png", "tumour"), strict=True))
    assert groups == [*np.repeat(range(30), 2), 0]


@pytest.mark.parametrize(
    "name",
    [
        lambda row, label, count: f"ISIC_{row:07}.jpg",
        lambda row, label, count: f"{label}/{count}.png",
        lambda row, label, count: f"{label}/{label} ({count}).png",
        lambda row, label, count: f"{label}/{count}_{label}.png",
        lambda row, label, count: f"{label}/{count}_left.png",
        lambda row, label, count: f"{KINDS.index(label)}_{row}.png",
        lambda row, label, count: f"{row}_{20 + row * 7 % 40}.png",
        lambda row, label, count: f"IMG_202403{row % 28 + 1:02}_WA{row:04}.jpg",
        lambda row, label, count: f"Screenshot 2024-03-{row % 28 + 1:02} at 10.{row // 10:02}.{row % 10:02}.png",
        lambda row, label, count: f"{uuid.UUID(int=row % 50 * 2**96 + row)}.png",
    ],
)
def test_counters_dates_and_classes_join_nothing(name):
    labels = pd.Series([kind(row) for row in range(120)])
    names = list(map(name, range(120), labels, labels.groupby(labels).cumcount()))
    assert groups_by_name(names, labels) == list(range(120))


def test_numbers_that_start_again_in_each_split_are_other_patients():
    rows = [
        (f"{split}/{patient}_{shot}.png", kind(patient), split)
        for split, patients in [("train", 30), ("test", 12)]
        for patient in range(patients)
        for shot in range(2)
    ]
    assert groups_by_name(*zip(*rows, strict=True)) == np.repeat(range(42), 2).tolist()


@given(st.lists(st.text("ab1_-. ()@rlé/", min_size=1, max_size=9), min_size=1, max_size=25, unique=True))
def test_no_guess_makes_one_large_group(names):
    assert np.bincount(groups_by_name(names, ["a"] * len(names))).max() <= 8


def test_a_pattern_names_the_patients():
    people = [first + last for first in "abcd" for last in "xyz"]
    write_images(ROOT, [f"{kind(row)}/{person}{shot}.png" for row, person in enumerate(people) for shot in range(3)])
    table = ltmed.load_data(ROOT, group_pattern=r"/([a-z]+)\d").table
    assert table.groupby(table["image"].str[-7:-5])["group"].nunique().tolist() == [1] * 12
    assert table["group"].nunique() == 12
    for pattern, message in [("zzz", "matches no path"), ("(", "regular expression")]:
        with pytest.raises(LtmedError, match=message):
            ltmed.load_data(ROOT, group_pattern=pattern)


def test_two_eyes_in_a_table_stay_on_one_side_unless_grouping_is_off():
    names = [f"{patient}_{eye}" for patient in range(30) for eye in ("left", "right")]
    write_images(ROOT, [f"{name}.png" for name in names])
    labels = pd.DataFrame({"image": names, "label": [kind(row) for row in range(60)]})
    data = ltmed.load_data(ROOT, labels=labels)
    assert data.table["group"].nunique() == 30 and "60 images form 30 groups" in str(data)
    assert ltmed.load_data(ROOT, labels=labels, group_column="none").table["group"].nunique() == 60


def test_the_other_eye_of_a_study_patient_joins_neither_the_pool_nor_a_cohort():
    write_images(ROOT, [f"{kind(patient)}/{patient}_left.png" for patient in range(30)])
    write_images(Path("later"), [f"{kind(patient)}/{patient}_right.png" for patient in range(42)], (9, 9))
    data = ltmed.load_data(ROOT, unlabelled="later")
    assert sorted(data.unlabelled.table["image"]) == sorted(f"{kind(one)}/{one}_right.png" for one in range(30, 42))

    model = ltmed.fit(data, "erm", out="study", **TINY | {"epochs": 1})
    with pytest.raises(LtmedError, match=f"{(data.table['split'] != 'test').sum()} of 42 images have the id"):
        model.evaluate("later")


def test_slides_several_folders_down_are_the_groups():
    folders = [f"{kind(slide)}/all/{'xy'[slide % 2]}/S{slide}" for slide in range(12)] + ["rare/S12"]
    write_images(ROOT, [f"{folder}/{power}X/{shot}.png" for folder in folders for power in (4, 10) for shot in "ab"])
    table = ltmed.load_data(ROOT).table
    slides = table["image"].str.extract(r"(S\d+)")[0]
    assert table["group"].nunique() == 13 and (table.groupby(slides)["group"].nunique() == 1).all()


def test_named_patients_above_numbered_visits_are_the_groups():
    people = list(enumerate("abcdefghijkl"))
    write_images(ROOT, [f"{kind(row)}/{name}/{2 * row + visit}/x.png" for row, name in people for visit in range(2)])
    assert ltmed.load_data(ROOT).table["group"].nunique() == 12


@pytest.mark.parametrize("top", ["Patient {}", "{}"])
def test_patients_above_classes_never_become_the_classes(top):
    write_images(ROOT, [f"{top.format(10 + one)}/{kind(shot)}/{shot}.png" for one in range(10) for shot in range(3)])
    with pytest.raises(LtmedError, match="look like patients.*'cyst', 'tumour', pass --class-level 2"):
        ltmed.load_data(ROOT)
    data = ltmed.load_data(ROOT, class_level=2)
    assert data.classes == ["cyst", "tumour"] and data.table["group"].nunique() == 10


def test_numbered_classes_above_patients_are_classes():
    write_images(ROOT, [f"{one % 5}/{100 + one}/{shot}.png" for one in range(20) for shot in "ab"])
    data = ltmed.load_data(ROOT)
    assert data.classes == list("01234") and data.table["group"].nunique() == 20


def write_mask(name, number):
    (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    disc = np.hypot(*np.indices((48, 48)) - 24) < 22 - number % 12
    Image.fromarray(np.uint8(255 * disc * (number % 5 > 0))).save(ROOT / name)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0}/{1}.png", "{0}/{1}_mask.png"),
        ("{0}/{1}.png", "{0}/Umriss-{1}.jpg"),
        ("{0}/{1}.jpg", "{0}/{1}.png"),
        ("{0}/images/{1}.png", "{0}/outlines/{1}.png"),
        ("{0}/{1}.png", "masks/{1}.png"),
    ],
)
def test_masks_are_left_out_and_reported(image, mask):
    names = [image.format(kind(number), number) for number in range(24)]
    write_images(ROOT, names, (48, 48))
    for number in range(24):
        write_mask(mask.format(kind(number), number), number)
    data = ltmed.load_data(ROOT)
    assert sorted(data.table["image"]) == sorted(names) and data.classes == ["cyst", "tumour"]
    assert "24 files are masks" in str(data) and data.table["group"].nunique() == 24


@pytest.mark.parametrize("lists_masks", [False, True])
def test_a_table_labels_the_images_and_not_their_masks(lists_masks):
    names = [f"images/{number}.png" for number in range(24)]
    write_images(ROOT, names, (48, 48))
    for number in range(24):
        write_mask(f"masks/{number}.png", number)
    cells = [*names, *(f"masks/{number}.png" for number in range(24))] if lists_masks else range(24)
    labels = pd.DataFrame({"image": cells, "label": [kind(row) for row in range(len(cells))]})
    assert ltmed.load_data(ROOT, labels=labels).table["image"].tolist() == names


@pytest.mark.parametrize("colour", [(240, 160, 200), (240, 240, 240)])
def test_pale_tissue_is_no_mask(colour):
    write_images(ROOT, [f"{kind(number)}/dark_{number}.png" for number in range(12)], (48, 48))
    for number, grain in enumerate(np.random.default_rng(0).integers(-12, 12, (12, 48, 48, 3))):
        Image.fromarray(np.uint8(grain + colour)).save(ROOT / kind(number) / f"pale_{number}.png")
    assert len(ltmed.load_data(ROOT).table) == 24


def test_photographs_called_mask_and_a_class_of_flat_images_stay():
    write_images(ROOT, [f"{name}/{number}.png" for name in ("mask", "tissue") for number in range(10)], (48, 48))
    for number in range(12):
        write_mask(f"empty/{number}.png", number)
    assert len(ltmed.load_data(ROOT).table) == 32


@pytest.mark.parametrize("inner", ["scans", "archive"])
def test_a_copy_of_the_folder_inside_itself_is_left_out(inner):
    names = [f"{split}/{kind(number)}/{number}.png" for split in ("train", "test") for number in range(12)]
    shutil.move(shutil.copytree(write_images(ROOT, names), "copy"), ROOT / inner)
    data = ltmed.load_data(ROOT)
    assert sorted(data.table["image"]) == sorted(names) and "24 files are a second copy" in str(data)


def test_a_folder_that_unpacking_doubled_is_read():
    write_images(ROOT / ROOT, [f"{kind(number)}/{number}.png" for number in range(12)])
    assert ltmed.load_data(ROOT).classes == ["cyst", "tumour"]
