import os
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import settings
from PIL import Image

import ltmed
from ltmed.schemes.base import Scheme
from ltmed.train.result import StageResult

settings.register_profile("ltmed", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("ltmed")

REPOSITORY = Path(__file__).resolve().parent.parent
SHARED = REPOSITORY.parent / "shared"
# Small enough for a stage to take a fraction of a second.
TINY = {"preset": "demo", "epochs": 3, "device": "cpu", "precision": "fp32", "progress": False}
LONGER = TINY | {"epochs": 5, "size": 8}
# Not in order of frequency, and with names that break careless code.
COUNTS = {"<b>rare</b>": 12, "common": 100, "=1+1": 30, "$x_$": 18}
WITH_ALL_METHODS = ("analyses", "clinic", "deploy", "mechanisms", "methods", "multi_label")


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def blobs(counts, shape=(16, 16, 3)):
    """Noisy images whose class shows, imperfectly, in the brightness of a band."""
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(counts)), counts)
    images = generator.integers(0, 120, (len(labels), *shape))
    images[:, : shape[0] // 2] += (25 * labels + generator.integers(0, 35, len(labels))).reshape(-1, *[1] * len(shape))
    return images.clip(0, 255).astype(np.uint8), labels


def write_folder(root, counts, shape=(16, 16, 3)):
    for index, (image, label) in enumerate(zip(*blobs(list(counts.values()), shape), strict=True)):
        folder = root / list(counts)[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return root


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The studies of all methods take a minute or two, so the tests that use them share one process."""
    for item in items:
        if item.path.stem in {f"test_{name}" for name in WITH_ALL_METHODS}:
            item.add_marker(pytest.mark.xdist_group("all methods"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_files(tmp_path_factory):
    """No test may see a settings.ini or a study of the checkout, or the user's own data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("session"))
        patch.setenv("LTMED_DATA", str(tmp_path_factory.mktemp("catalogue")))
        patch.setenv("LTMED_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _own_directory(tmp_path):
    before = Path.cwd()
    os.chdir(tmp_path)
    yield
    os.chdir(before)


@pytest.fixture
def without_report_page(monkeypatch):
    """Drawing report.html takes most of a tiny study's time, and tests of training never open it."""
    monkeypatch.setattr("ltmed.report.page.report_page", lambda study: "")


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    images, labels = blobs(list(COUNTS.values()))
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, images=images, labels=labels, class_names=list(COUNTS))
    return path


@pytest.fixture(scope="session")
def data(archive):
    return ltmed.load_data(archive)


@pytest.fixture(scope="session")
def study(data, tmp_path_factory):
    return ltmed.compare(data, "core", seeds=2, out=tmp_path_factory.mktemp("study"), **TINY)


def write_images(root, names, shape=(8, 8)):
    """A different picture under each name."""
    generator = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, shape, np.uint8)).save(root / name)
    return root


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=None, **tags):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    dataset.update({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage} | tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def split_images(data, split):
    return data.source.images[data.table.index[data.positions(split)]]


@pytest.fixture(scope="session")
def findings(tmp_path_factory):
    """Multi-label data in which each finding lights a quadrant, and a tenth of the labels is unknown."""
    generator = np.random.default_rng(0)
    labels = (generator.random((300, 4)) < [0.1, 0.5, 0.25, 0.15]).astype(int)
    images = generator.integers(0, 150, (300, 16, 16, 3))
    for label, colour in enumerate([(70, 0, 0), (0, 70, 0), (0, 0, 70), (30, 30, 30)]):
        top, left = 8 * (label // 2), 8 * (label % 2)
        images[labels[:, label] == 1, top : top + 8, left : left + 8] += colour
    labels[generator.random(labels.shape) < 0.1] = -1
    path = tmp_path_factory.mktemp("data") / "findings.npz"
    np.savez(path, images=images.astype(np.uint8), labels=labels, class_names=["<b>", "=1+1", "$x$", "../a"])
    return ltmed.load_data(path)


@pytest.fixture(scope="session")
def pooled(tmp_path_factory):
    """A steep tail, not in order of frequency, with the images that the cut removed as an unlabelled pool."""
    images, labels = blobs([70, 230, 90, 80])
    path = tmp_path_factory.mktemp("data") / "pooled.npz"
    np.savez(path, images=images, labels=labels)
    return ltmed.load_data(path, ratio=20, unlabelled="leftover")


def study_of_all(data, folder):
    """The study, with each scheme that it trained under `schemes`, by part name and in order."""
    schemes, build = {}, ltmed.Part.build

    def noting(part, **supplies):
        built = build(part, **supplies)
        if isinstance(built, Scheme) and not supplies:
            schemes.setdefault(part.name, []).append(built)
        return built

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ltmed.Part, "build", noting)
        study = ltmed.compare(data, "all", seeds=1, out=folder, **LONGER)
    study.schemes = schemes
    return study


@pytest.fixture(scope="session")
def every(pooled, tmp_path_factory):
    return study_of_all(pooled, tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def findings_study(findings, tmp_path_factory):
    return study_of_all(findings, tmp_path_factory.mktemp("study"))


def stages(study, method):
    return [StageResult(study.folder / "stages" / key) for key in study.runs[method, 0]["stage_keys"]]


def differing(first, second):
    return {name for name in first if not torch.equal(first[name], second[name])}
