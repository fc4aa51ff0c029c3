"""Each catalogue set in its published layout, with generated images."""

import shutil
import tarfile
from pathlib import Path

import medmnist
import numpy as np
import pandas as pd
import pytest
from conftest import shared, write_images

import ltmed
from ltmed import LtmedError
from ltmed.data.catalogue.medmnist import MEDMNIST


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LTMED_DATA", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def write_many(root, names):
    """Tiny distinct pictures, many times faster than encoding each. The reader goes by content, not by extension."""
    blank = (write_images(root, ["first.bmp"], (2, 2, 3)) / "first.bmp").read_bytes()
    (root / "first.bmp").unlink()
    for folder in {Path(name).parent for name in names}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        (root / name).write_bytes(blank[:-8] + number.to_bytes(4) + blank[-4:])


def counts(data, split="train"):
    return data.summary()[split].tolist()


def ends(data):
    return np.bincount(data.groups, minlength=3).cumsum().tolist()


def assert_no_leak(data, subjects):
    assert data.table.groupby(subjects)["split"].nunique().max() == 1


def test_isic(home):
    shutil.copytree(shared("data/labels/isic2019"), home / "isic")
    metadata = pd.read_csv(home / "isic/ISIC_2019_Training_Metadata.csv").set_index("image")
    write_many(home / "isic/ISIC_2019_Training_Input", [f"{name}.jpg" for name in metadata.index])
    for ratio, total, rarest in [(None, 10_322, 51), (200, 9_400, 25), (500, 8_494, 11)]:
        data = ltmed.load_data("isic2019", ratio=ratio)
        assert (sum(counts(data)), counts(data)[-1], counts(data, "val"), counts(data, "test")) == (
            total,
            rarest,
            [50] * 8,
            [100] * 8,
        )
    assert list(data.summary().index) == ["NV", "MEL", "BCC", "BKL", "AK", "SCC", "VASC", "DF"] and ends(data) == [
        2,
        5,
        8,
    ]
    assert "of 800 test" in repr(data)

    clean = ltmed.load_data("isic2019", drop_overlap=True)
    assert_no_leak(clean, metadata["lesion_id"][clean.table["image"].str[:-4]].to_numpy())
    assert counts(clean, "test") == [100] * 8 and counts(clean)[:6] == [5000, 2590, 1342, 695, 360, 187]

    lists = pd.read_csv(shared("data/monica_splits/isic_100.csv.gz"))
    Path("numpy/isic").mkdir(parents=True)
    for split, rows in lists.groupby("split"):
        np.save(f"numpy/isic/{split}_100.npy", rows["image"].to_numpy(str))
    Path("numpy/isic/dic.npy").write_text("never opened")
    exact = ltmed.load_data("isic2019", split_lists="numpy")
    assert dict(exact.table[["image", "split"]].to_numpy()) == dict(lists[["image", "split"]].to_numpy())
    assert "383 of 800 test" in repr(exact)


def test_kvasir(home):
    table, lists = (
        pd.read_csv(shared("data/labels/hyperkvasir/2_fold_split.csv"), sep=";"),
        shared("data/monica_splits/kvasir_20.csv.gz"),
    )
    write_many(
        home / "labeled-images", ("lower-gi-tract/findings/" + table["class-name"] + "/" + table["file-name"]).tolist()
    )
    data, exact = ltmed.load_data("kvasir"), ltmed.load_data("kvasir", split_lists=lists)
    assert sum(counts(data)) == 4656 and counts(data, "test") == [100] * 14 and ends(data) == [4, 8, 14]
    pd.testing.assert_frame_equal(data.summary(), exact.summary())


def test_ham10000_and_the_leak_free_derma(monkeypatch):
    monkeypatch.setenv("LTMED_DATA", str(shared("data")))
    data = ltmed.load_data("ham10000")
    assert len(data.table) == 10_015 and data.flips == "hv" and data.table["group"].nunique() <= 7470
    assert "688 of 2,005 test" in repr(ltmed.load_data("derma"))  # 693 before the cut.
    clean = ltmed.load_data("derma", drop_overlap=True)
    assert_no_leak(clean, clean.table["group"])
    assert len(clean.positions("test")) == 2005


def test_odir_from_kaggle(home):
    shutil.copy(shared("data/labels/odir/full_df.csv"), home)
    (home / "preprocessed_images").symlink_to(shared("data/odir5k/images"))
    data = ltmed.load_data("odir")
    labels = data.split_table().set_index("image")["label"]
    assert len(data.table) == 6392 and ends(data) == [3, 9, 12]
    assert labels[["preprocessed_images/0_left.jpg", "preprocessed_images/0_right.jpg"]].tolist() == [
        "cataract",
        "normal",
    ]
    assert_no_leak(data, data.table["image"].str.extract(r"(\d+)_", expand=False))


def test_the_full_odir_release(home):
    names = []
    for start, name in zip([0, 10, 20], ["Training Set", "Off-site Test Set", "On-site Test Set"], strict=True):
        ids, keywords = range(start, start + 4), ["normal fundus", "glaucoma\uff0cdrusen"] * 2
        table = {"ID": ids} | {f"{side}-Fundus": [f"{n}_{side.lower()}.jpg" for n in ids] for side in ("Left", "Right")}
        table |= {
            "Left-Diagnostic Keywords": keywords,
            "Right-Diagnostic Keywords": "severe proliferative diabetic retinopathy",
        }
        (home / name / "Annotation").mkdir(parents=True)
        pd.DataFrame(table).to_excel(
            home / name / f"Annotation/{name.lower()[:-4]} annotation (English).xlsx", index=False
        )
        names += [f"{name}/Images/{file}" for file in table["Left-Fundus"] + table["Right-Fundus"]]
    write_many(home, names)
    data = ltmed.load_data("odir")
    assert data.classes == ["glaucoma", "normal", "other", "proliferative DR"]
    assert [data.counts(split).tolist() for split in ("train", "val", "test")] == [[2, 2, 2, 4]] * 3


@pytest.mark.parametrize(
    "folders",
    [
        ["1. Original Images/" + name for name in ("a. Training Set", "b. Validation Set", "c. Testing Set")],
        ["Training_Set/Training", "Evaluation_Set/Validation", "Test_Set/Test"],
    ],
)
def test_rfmid(folders, home):
    table, names = pd.read_csv(shared("data/labels/rfmid/RFMiD_Training_Labels.csv")), []
    (home / "2. Groundtruths").mkdir()
    for letter, word, folder, rows in zip(
        "abc", ["Training", "Validation", "Testing"], folders, [1920, 640, 600], strict=True
    ):
        table[:rows].to_csv(home / f"2. Groundtruths/{letter}. RFMiD_{word}_Labels.csv", index=False)
        names += [f"{folder}/{number}.png" for number in table["ID"][:rows]]
    write_many(home, names)
    data = ltmed.load_data("rfmid")
    assert data.summary()["train"][["normal", "DR", "OTHER", "ST"]].tolist() == [401, 376, 34, 5] and ends(data) == [
        6,
        14,
        29,
    ]
    assert data.table["split"].value_counts().tolist() == [1920, 640, 600]


def test_chexpert(home):
    findings = ["No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"]
    findings += ["Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"]
    findings += ["Fracture", "Support Devices"]
    cells = pd.DataFrame(np.random.default_rng(0).choice([1, 0, -1, np.nan], (240, 14)), columns=findings)
    paths = [
        f"CheXpert-v1.0-small/{'train' if n < 200 else 'valid'}/patient{n // 2:05}/study{n % 2 + 1}/view1_frontal.jpg"
        for n in range(240)
    ]
    write_many(home, paths)
    table = pd.DataFrame(
        {"Path": paths, "Sex": "Female", "Age": 60, "Frontal/Lateral": "Frontal", "AP/PA": ["AP", "PA"] * 120}
    ).join(cells)
    table[:200].to_csv(home / "CheXpert-v1.0-small/train.csv", index=False)
    table[200:].to_csv(home / "CheXpert-v1.0-small/valid.csv", index=False)
    data = ltmed.load_data("chexpert")
    assert np.array_equal(data.source.findings, cells == 1) and ends(data) == [4, 10, 14]
    assert data.positions("test").tolist() == list(range(200, 240)) and abs(len(data.positions("val")) - 40) <= 4
    assert_no_leak(data, np.arange(240) // 2)

    own = ltmed.load_data(home / "CheXpert-v1.0-small/train.csv")  # The same table, without the catalogue.
    assert np.array_equal(own.source.findings, cells[:200].fillna(0)) and own.classes == findings
    assert_no_leak(own, np.arange(200) // 2)


@pytest.mark.parametrize(
    ("classes", "totals", "groups"), [(10, [12_406, 13_996], [8, 10, 10]), (100, [10_847, 12_608], [35, 70, 100])]
)
def test_cifar(classes, totals, groups, home):
    records = np.zeros((50_000 + classes, (1 if classes == 10 else 2) + 3072), np.uint8)
    records[:, -3073] = np.arange(len(records)) % classes
    records[:, -3072:-3068] = np.arange(len(records), dtype="<u4")[:, None].view(np.uint8)
    records[:, -1] = 255  # The last blue pixel.
    (folder := Path(f"cifar-{classes}-batches-bin" if classes == 10 else "cifar-100-binary")).mkdir()
    files = [f"data_batch_{part}.bin" for part in range(1, 6)] if classes == 10 else ["train.bin"]
    for name, part in zip(files, np.split(records[:50_000], len(files)), strict=True):
        part.tofile(folder / name)
    records[50_000:].tofile(folder / ("test_batch.bin" if classes == 10 else "test.bin"))
    (folder / ("batches.meta.txt" if classes == 10 else "fine_label_names.txt")).write_text(
        "".join(f"c{n}\n" for n in range(classes))
    )
    if classes == 10:
        shutil.move(folder, home)
    else:
        with tarfile.open(home / "cifar-100-binary.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(folder)
    data = ltmed.load_data(f"cifar{classes}")
    assert [data.counts().sum(), ltmed.load_data(f"cifar{classes}", ratio=50).counts().sum()] == totals
    assert ends(data) == groups and data.source.images[0, -1, -1].tolist() == [0, 0, 255]
    assert data.counts("val")[1:].all() and data.counts("test").tolist() == [1] * classes


@pytest.mark.parametrize(
    ("name", "prefix", "words"),
    [
        ("imagenet_lt", "ImageNet_LT", ["val", "test"]),
        ("places_lt", "Places_LT", ["val", "test"]),
        ("inaturalist", "iNaturalist18", ["val"]),
    ],
)
def test_list_files(name, prefix, words, home):
    names = []
    for word, sizes in {"train": [150, 40, 5], **dict.fromkeys(words, [2, 2, 2])}.items():
        rows = {f"{word}/n {label}/{number}.JPEG": label for label, size in enumerate(sizes) for number in range(size)}
        (home / f"{prefix}_{word}.txt").write_text("".join(f"{path} {label}\n" for path, label in rows.items()))
        names += rows
    write_many(home / "pictures", names)
    data = ltmed.load_data(name)
    assert len(data.table) == len(names) and ends(data) == [1, 2, 3] and counts(data, "test") == [2, 2, 2]


@pytest.mark.parametrize("name", MEDMNIST)
def test_every_medmnist_set(name, home):
    classes, generator, arrays = len(medmnist.INFO[f"{name}mnist"]["label"]), np.random.default_rng(0), {}
    for split, copies in [("train", 100), ("val", 2), ("test", 2)]:
        labels = np.tile(np.arange(classes), copies)[:, None]
        arrays[f"{split}_labels"] = generator.integers(0, 2, (len(labels), classes)) if name == "chest" else labels
        arrays[f"{split}_images"] = generator.integers(0, 256, (len(labels), 4, 4), np.uint8)
    np.savez(home / f"{name}mnist.npz", **arrays)
    data = ltmed.load_data(name)
    assert len(data.classes) == classes and (data.task == "multi-label") == (name == "chest")
    if MEDMNIST[name].ratio:
        assert (counts(data)[0], counts(data)[-1]) == (100, 1)


def test_monicas_medmnist_lists(home):
    lists = pd.read_csv(file := shared("data/monica_splits/organcmnist.csv.gz"))
    parts, arrays = lists["image"].str[:-4].str.split("_", expand=True).astype({1: int, 2: int}), {}
    for split, rows in parts.groupby(0):
        arrays[f"{split}_labels"] = np.zeros(rows[1].max() + 1, int)
        arrays[f"{split}_labels"][rows[1]] = rows[2]
        arrays[f"{split}_images"] = np.random.default_rng(len(rows)).integers(
            0, 256, (rows[1].max() + 1, 4, 4), np.uint8
        )
    np.savez(home / "organcmnist.npz", **arrays)
    assert counts(ltmed.load_data("organc", split_lists=file)) == [
        2986,
        1572,
        1173,
        750,
        473,
        299,
        188,
        119,
        75,
        47,
        30,
    ]
    with pytest.raises(LtmedError, match="not in this data set"):
        ltmed.load_data("organc", split_lists=file.with_name("organsmnist.csv.gz"))
    with pytest.raises(LtmedError, match="fix its ratio"):
        ltmed.load_data("organc", split_lists=file, ratio=10)


@pytest.mark.parametrize("name", ["isic2019", "kvasir", "ham10000", "odir", "rfmid", "chexpert", "places_lt"])
def test_an_absent_set_says_where_it_comes_from_and_goes(name, home):
    with pytest.raises(LtmedError, match=f"is not in {home}. Get the data from"):
        ltmed.load_data(name)
