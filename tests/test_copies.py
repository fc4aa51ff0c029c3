"""Near copies stay on one side of a split, and `evaluate` leaves out what trained the model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import TINY, shared, write_dicom
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

import ltmed
from ltmed import LtmedError
from ltmed.data import copies
from ltmed.data.arrange import make_folds
from ltmed.data.ids import id_key
from ltmed.data.likeness import thumbnail
from ltmed.deploy.external import read_cohort

EDITS = [
    lambda picture: picture,
    lambda picture: ImageOps.scale(picture, 0.6),
    lambda picture: picture.resize((80, 80)),
    ImageOps.mirror,
    lambda picture: picture.rotate(90, expand=True),
    lambda picture: picture.rotate(8),
    lambda picture: ImageEnhance.Brightness(picture).enhance(1.2),
    lambda picture: ImageOps.flip(picture).rotate(-8).convert("L"),
]


def photograph(seed):
    """Faint detail of its own on a bright oval that every photograph shares, as in fundus photographs."""
    coarse = np.random.default_rng(seed).integers(0, 40, (15, 20, 3), np.uint8)
    rows, columns = np.ogrid[-1:1:72j, -1:1:96j]
    oval = 40 + 120 * (np.hypot(rows, columns) < 0.7)
    return Image.fromarray((np.asarray(Image.fromarray(coarse).resize((96, 72))) + oval[..., None]).astype(np.uint8))


def lookalike(seed):
    """Too like `photograph(seed)` to be a stranger, and too different to be a copy."""
    grain = np.kron(np.random.default_rng(seed).normal(0, 5.7, (36, 48, 1)), np.ones((2, 2, 1)))
    return Image.fromarray((np.asarray(photograph(seed)) + grain).clip(0, 255).astype(np.uint8))


def save(picture, path):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=90)


def write_photographs(root, seeds):
    for seed in seeds:
        save(photograph(seed), f"{root}/{'ab'[seed % 2]}/{seed}.jpg")


def match(pictures):
    return copies.match_thumbnails(np.stack([thumbnail(np.atleast_3d(picture)) for picture in pictures]))


def same_partition(keys, expected):
    return np.array_equal(pd.factorize(np.asarray(keys))[0], pd.factorize(np.asarray(expected))[0])


@given(st.integers(0, 10**6), st.floats(-10, 10), st.integers(0, 3), st.booleans(), st.floats(0.6, 1.2))
def test_an_edited_copy_is_verified_and_a_stranger_is_not_joined(seed, angle, turns, is_mirrored, brightness):
    copy = ImageEnhance.Brightness(photograph(seed)).enhance(brightness).rotate(angle, Image.Resampling.BILINEAR)
    copy = (ImageOps.mirror(copy) if is_mirrored else copy).rotate(90 * turns, expand=True)
    for keys in match([photograph(seed), photograph(seed + 1), copy]):
        assert same_partition(keys, [0, 1, 0])


def test_our_split_and_folds_keep_copies_together_at_any_size(monkeypatch):
    write_photographs("scans", range(32))
    for seed in range(32):
        save(EDITS[seed % 8](Image.open(f"scans/{'ab'[seed % 2]}/{seed}.jpg")), f"scans/{'ab'[seed % 2]}/{seed}.tif")
        save(Image.open(name := f"scans/{'ab'[seed % 2]}/{seed}.tif"), name.replace(".tif", ".jpeg"))
        Path(name).unlink()
    data = ltmed.load_data("scans")
    stems = data.table["image"].str.partition(".")[0]
    assert same_partition(data.table["group"], stems) and "64 images have a near copy with the same label" in repr(data)
    assert all(part.table.groupby(stems)["split"].nunique().max() == 1 for part in [data, *make_folds(data, 3)])
    monkeypatch.setenv("LTMED_CACHE", "off")
    assert ltmed.load_data("scans", size=300).fingerprint() == data.fingerprint()


def test_copies_in_an_archive_stay_together():
    pictures = [edit(photograph(seed)) for seed in range(20) for edit in (EDITS[0], ImageOps.mirror)]
    np.savez("set.npz", images=np.stack(pictures), labels=np.arange(40) // 20)
    assert same_partition(ltmed.load_data("set.npz").table["group"], np.arange(40) // 2)


def test_only_a_verified_copy_refuses_a_given_split():
    write_photographs("scans/train", range(20))
    write_photographs("scans/test", range(20, 24))
    save(lookalike(0), "scans/test/a/alike.png")
    data = ltmed.load_data("scans", drop_overlap=True)
    assert len(data.table) == 25 and "2 images may be copies of one another, in another split" in repr(data)
    assert ltmed.load_data("scans").fingerprint() == data.fingerprint()
    save(photograph(21).rotate(8), "scans/train/b/turned.jpg")
    with pytest.raises(LtmedError, match="(?s)1 of 5 test images have a copy.*turned.jpg.*2 images have a near copy"):
        ltmed.load_data("scans")
    assert ltmed.load_data("scans", drop_overlap=True).fingerprint() == data.fingerprint()


def test_an_uncertain_match_joins_groups_and_only_a_copy_leaves_the_pool():
    write_photographs("scans", range(20))
    save(lookalike(0), "scans/a/alike.png")
    for name, picture in {"copy": ImageOps.mirror(photograph(1)), "alike": lookalike(2), "new": photograph(50)}.items():
        save(picture, f"pool/{name}.png")
    data = ltmed.load_data("scans", unlabelled="pool")
    groups = data.table.set_index("image")["group"]
    assert groups["a/0.jpg"] == groups["a/alike.png"] and groups.nunique() == 20
    assert "2 images may be copies of one another, so they stay in one split" in repr(data)
    assert data.unlabelled.table["image"].tolist() == ["alike.png", "new.png"]


def test_dozens_of_copies_of_one_photograph_form_one_group():
    turned = [photograph(0).rotate(angle) for angle in (-10, 0, 10)]
    pictures = [ImageEnhance.Brightness(picture).enhance(1 - step / 50) for picture in turned for step in range(12)]
    assert same_partition(match([*pictures, photograph(1)]).verified, [0] * 36 + [1])


def test_uncertain_matches_do_not_chain_into_one_group():
    grains = np.random.default_rng(0).normal(0, 3, (60, 48, 48))
    verified, possible = match((thumbnail(np.asarray(photograph(0)))[0] + grains).astype(np.uint8))
    assert len(set(verified)) == 60 and 1 < np.bincount(possible).max() <= 10


def test_blank_flat_and_tiny_images_match_nothing():
    generator = np.random.default_rng(0)
    blank = [np.full((64, 64), level, np.uint8) for level in (0, 1, 128, 255)]
    flat = list(generator.integers(100, 102, (20, 64, 64), np.uint8))
    tiny = [photograph(0).resize((side, side)) for side in (16, 20, 24)]
    assert len(set(match(blank + flat + tiny).possible)) == 27


def test_a_set_that_is_searched_in_cells_loses_no_copy():
    coarse = np.random.default_rng(0).integers(0, 256, (4200, 10, 10), np.uint8)
    pictures = [Image.fromarray(picture).resize((48, 48)) for picture in coarse]
    keys = match(pictures + [picture.rotate(8) for picture in pictures[:100]]).verified
    assert same_partition(keys, np.r_[np.arange(4200), np.arange(100)])


def test_real_photographs_keep_their_copies_on_one_side():
    folder = shared("data/ham10000")
    table = pd.read_csv(folder / "metadata.csv").drop_duplicates("lesion_id").sample(440, random_state=0)
    for name, label in zip(table["image_id"], table["dx"], strict=True):
        picture = Image.open(folder / "images" / f"{name}.jpg")
        (place := Path("scans", label)).mkdir(parents=True, exist_ok=True)
        shutil.copy(picture.filename, place)
        picture.save(place / f"{name}.again.jpg", quality=85)
        picture.resize((160, 120)).save(place / f"{name}.small.jpg")
    found = ltmed.load_data("scans").table
    assert same_partition(found["group"], found["image"].str.partition(".")[0])


def test_the_search_does_without_torch():
    code = "import sys, ltmed.deploy.overlap; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A study of 20 patients with two photographs each, who have a number and a distinctive id."""
    root = tmp_path_factory.mktemp("trained")
    write_photographs(root / "scans", range(40))
    seeds = np.arange(40)
    table = pd.DataFrame({"file": [f"{seed}.jpg" for seed in seeds], "dx": np.array(["a", "b"])[seeds % 2]})
    table = table.assign(patient=seeds % 20 + 1, lesion_id=[f"SKIN_{seed % 20 + 1:05}" for seed in seeds])
    data = ltmed.load_data(root / "scans", labels=table)
    study = ltmed.compare(data, "erm", 1, out=root / "study", **TINY)
    return study, data, table


@pytest.fixture
def model(trained):
    model = trained[0].model()
    model.study_folder = Path(shutil.copytree(trained[0].folder, "study"))
    return model


def patients_in(trained, *splits):
    _, data, table = trained
    return sorted(set(table["patient"][data.table["split"].isin(splits).to_numpy()]))


def cohort(**columns):
    """The options for new photographs, one for each value of the columns."""
    seeds = range(100, 100 + len(next(iter(columns.values()))))
    write_photographs("cohort", seeds)
    names, labels = [f"{seed}.jpg" for seed in seeds], ["ab"[seed % 2] for seed in seeds]
    return {"labels": pd.DataFrame({"file": names, "dx": labels, **columns})}


def scored(model, options, split=None):
    found = read_cohort(model, "cohort", split, False, options)
    return found.rows.tolist(), " ".join(found.notes)


def test_new_photographs_of_training_patients_are_left_out(trained, model):
    numbers = [patients_in(trained, split)[0] for split in ("train", "val", "test")] + [77, 78, 79]
    options = cohort(lesion_id=[f"skin-{number:05}" for number in numbers])
    rows, notes = scored(model, options)
    assert rows == [2, 3, 4, 5] and "2 of 6 images are copies or patients" in notes and "not be checked" not in notes
    assert len(model.evaluate("cohort", **options).labels) == 4
    rows, notes = scored(model, options, "all")
    assert len(rows) == 6 and "too good" in notes
    assert "SKIN" not in Path("study/split.csv").read_text().upper()


def test_bare_numbers_have_two_readings(trained, model):
    options = cohort(patient=[patients_in(trained, "train")[0], patients_in(trained, "test")[0], 77, 78])
    with pytest.raises(LtmedError, match="1 of 4 images.*100.jpg.*--patient-ids same.*--patient-ids other"):
        scored(model, options)
    assert scored(model, options | {"patient_ids": "same"})[0] == [1, 2, 3]
    assert scored(model, options | {"patient_ids": "other"})[0] == [0, 1, 2, 3]
    with pytest.raises(LtmedError, match="same"):
        scored(model, options | {"patient_ids": "sane"})


def test_a_number_in_a_path_is_the_number_in_the_table(trained, model):
    for seed, number in enumerate([patients_in(trained, "train")[0], 77, 78]):
        save(photograph(100 + seed), f"cohort/{'ab'[seed % 2]}/Patient_{number:03}.jpg")
    rows = read_cohort(model, "cohort", None, False, {"patient_ids": "same"})
    assert sorted(rows.source.table["image"][rows.rows]) == ["a/Patient_078.jpg", "b/Patient_077.jpg"]


def test_a_verified_copy_and_its_patient_are_left_out(trained, model):
    first, second = (trained[1].positions("train")[:2]).tolist()
    options = cohort(patient=[70, 70, 71, 72, 73])
    save(ImageOps.mirror(photograph(first)), "cohort/a/100.jpg")
    lookalike(second).save("cohort/a/102.jpg", "png")
    save(photograph(trained[1].positions("test")[0]), "cohort/b/103.jpg")
    assert scored(model, options)[0] == [2, 3, 4]


def test_the_studys_own_data_is_scored_on_its_test_split(trained, model):
    found = read_cohort(model, trained[1], None, False, {})
    assert found.rows.tolist() == trained[1].positions("test").tolist()


def test_what_cannot_be_checked_is_said(trained, model):
    options = cohort(patient=[70, 71])
    assert "this cohort has no patient ids" in scored(model, {})[1]
    Path("study/trained_files.json").write_text(json.dumps([*trained[1].trained_files(), "gone.jpg"]))
    assert "Copies of 1 of the study's images could not be checked" in scored(model, options)[1]
    pd.read_csv("study/split.csv").drop(columns="id_hashes").to_csv("study/split.csv", index=False)
    assert "split.csv lists no patient ids" in scored(model, options)[1]
    model.study_folder = None
    rows, notes = scored(model, options)
    assert rows == [0, 1] and "Patients could not be checked" in notes and "Near copies could not be checked" in notes


def test_dicom_ids_and_subfolders_reach_the_split_table():
    generator = np.random.default_rng(0)
    for number in range(20):
        pixels = generator.integers(0, 255, (8, 8), np.uint8)
        write_dicom(f"scans/{'ab'[number % 2]}/K{number}/1.dcm", pixels, PatientID=f"{number + 1:04}")
    table = ltmed.load_data("scans").split_table().set_index("image")
    assert set(table["id_hashes"]["a/K6/1.dcm"].split()) == {id_key("patient 7"), id_key("k6")}
