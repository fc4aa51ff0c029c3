"""One scale for deep files whose values have units, and each image's own for the others."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, write_dicom
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ltmed
from ltmed import LtmedError, read_image
from ltmed.data import store
from ltmed.data.images import open_measured
from ltmed.data.scales import choose_scale, own_range

CENTRE = (16, 16, 0)


def slices(count=20):
    """Hounsfield units of bodies of several sizes: water in the centre, and bone or lung in some."""
    generator, radius = np.random.default_rng(0), np.hypot(*np.ogrid[-16:16, -16:16])
    for number in range(count):
        values = np.where(radius < 9 + number % 7, 40, -1000) + generator.normal(0, 10, radius.shape)
        values[10:14, 12:20] = [40, -800, 400, 1500 + 40 * number][number % 4]
        values[CENTRE[:2]] = 0
        yield values.round().clip(-1024)


def chosen(paths, wanted="auto"):
    """The scale and the levels pass through JSON, as they do in a model and in the cache."""
    levels = json.loads(json.dumps([open_measured(path)[1] for path in paths]))
    return json.loads(json.dumps(choose_scale(levels, wanted)))


def greys(paths, scale):
    return np.array([read_image(path, scale)[CENTRE] for path in paths], int)


def saved(images, suffix="png", kind=np.uint16):
    paths = []
    for number, values in enumerate(images):
        paths.append(f"{number}.{suffix}")
        Image.fromarray(values.astype(kind)).save(paths[-1])
    return paths


@pytest.mark.parametrize(
    ("offset", "suffix", "kind"),
    [(1024, "png", np.uint16), (32_768, "png", np.uint16), (0, "tif", np.int32), (0, "tif", np.float32)],
)
def test_water_is_one_grey_in_exported_ct(offset, suffix, kind):
    paths = saved((values + offset for values in slices()), suffix, kind)
    scale, (note,) = chosen(paths)
    assert set(greys(paths, scale)) == {round(255 * 1024 / (1024 + 2260))} and "share one scale" in note
    assert np.ptp(greys(paths, chosen(paths, "image")[0])) > 100


@pytest.mark.parametrize("gains", [np.geomspace(1, 2, 20), np.geomspace(0.3, 15, 20), [1] * 17 + [9] * 3])
def test_a_gain_leaves_no_trace_in_mri(gains):
    anatomy = next(slices()) + 1024
    paths = saved(gain * anatomy for gain in gains)
    scale, (note,) = chosen(paths)
    assert np.ptp(greys(paths, scale)) <= 1 and "own scale" in note
    assert np.ptp(greys(paths, chosen(paths, "set")[0])) > 100


def test_a_saturated_marker_does_not_pass_for_units():
    images = [gain * (next(slices()) + 1024) for gain in np.geomspace(0.05, 0.5, 12)]
    for image in images:
        image[0, :10] = 65_535
    assert chosen(saved(images))[0] == {}


def test_a_few_files_are_no_evidence_of_units():
    assert chosen(saved(values + 1024 for values in slices(3)))[0] == {}


def write_scans(modality, windows):
    paths = [f"{modality}{number}.dcm" for number in range(len(windows))]
    for number, (values, (centre, width)) in enumerate(zip(slices(len(windows)), windows, strict=True)):
        intercept = -1024 * (number % 2)
        tags = {"WindowCenter": centre, "WindowWidth": width, "RescaleSlope": 1, "RescaleIntercept": intercept}
        write_dicom(paths[number], (values - intercept).astype(np.int16), Modality=modality, **tags)
    return paths


def test_ct_gets_one_window_that_covers_all_and_mri_keeps_its_own():
    windows = [(40, 400)] * 3 + [(-600, 1500)]
    ct, mri = write_scans("CT", windows), write_scans("MR", windows)
    scale, notes = chosen(ct + mri)
    assert scale == {"CT DICOM": [-1350, 239]} and len(notes) == 2
    assert greys(ct, scale).tolist() == [217] * 4 and greys(mri, scale).tolist() == [102, 102, 102, 230]
    assert greys(ct, None).tolist() == [102, 102, 102, 230]  # As a model without a scale was trained.
    with pytest.raises(LtmedError, match="CT DICOM and MR DICOM"):
        chosen(ct + mri, [0, 100])


def test_a_shared_window_is_kept_and_a_stray_one_does_not_widen_it():
    paths = write_scans("CT", [(40, 80)] * 49 + [(500, 3000)])
    scale = chosen(paths)[0]
    assert scale == {"CT DICOM": [0, 79]} and np.array_equal(read_image(paths[0], scale), read_image(paths[0]))


def test_a_given_scale_applies_to_deep_files_alone():
    Image.fromarray(np.array([[50, 100, 200, 700]], np.uint16)).save("deep.png")
    Image.fromarray(np.array([[50, 100, 200]], np.uint8)).save("plain.png")
    scale, notes = chosen(["deep.png", "plain.png"], [100, 600])
    assert read_image("deep.png", scale).ravel().tolist() == [0, 0, 51, 255] and len(notes) == 1
    assert read_image("plain.png", scale).ravel().tolist() == [50, 100, 200]
    assert chosen(["plain.png"]) == [{}, []]


def write_ct(root, count, offset=1024):
    for number, values in enumerate(slices(count)):
        (folder := Path(root, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        texture = np.kron(np.random.default_rng([number, count]).integers(0, 200, (8, 8)), np.ones((4, 4)))
        texture[CENTRE[:2]] = 0
        Image.fromarray((values + texture + offset).astype(np.uint16)).save(folder / f"{number}.png")
    return sorted(Path(root).rglob("*.png"))


def test_a_model_reads_every_file_with_the_scale_of_its_training():
    write_ct("scans", 40)
    new, data = write_ct("clinic", 12), ltmed.load_data("scans", unlabelled="clinic")
    (water,) = set(store.decode(data, 32)[:, 16, 16, 0])
    assert "share one scale" in repr(data)
    model = ltmed.load_model(ltmed.fit(data, "erm", **TINY | {"size": 32, "epochs": 1}).save("model"))
    cohort = ltmed.inspect("clinic").data.source
    assert cohort.scale != data.source.scale == model.description["preprocessing"]["scale"]
    assert (
        set(model.squares(new)[:, 16, 16, 0]) == set(model.squares_of(cohort, np.arange(12))[:, 16, 16, 0]) == {water}
    )
    assert "one scale" not in " ".join(model.evaluate("clinic", split="all").notes)

    del model.description["preprocessing"]["scale"]  # As in formats 1 to 3.
    values = np.array(Image.open(new[0]))
    values[0, 0] = 65_535
    Image.fromarray(values).save(new[0])
    extremes = np.rint(255 * (values - values.min()).astype(float) / np.ptp(values))
    assert np.array_equal(model.squares(new[:1])[0, ..., 0], extremes)
    assert np.array_equal(model.squares_of(ltmed.inspect("clinic").data.source, np.arange(1))[0, ..., 0], extremes)


def test_the_option_overrules_the_scale_and_keeps_the_split():
    write_ct("scans", 40)
    auto, own, given = (ltmed.load_data("scans", scale=scale) for scale in ("auto", "image", "24,2024"))
    assert own.source.scale == {} and set(store.decode(given, 32)[:, 16, 16, 0]) == {128}
    assert len({data.fingerprint() for data in (auto, own, given)}) == 3 and auto.table.equals(own.table)
    for wrong in ("5,1", "1", "nan,1", "ct", 7):
        with pytest.raises(LtmedError, match="Option scale must be"):
            ltmed.load_data("scans", scale=wrong)


@given(st.floats(0.6, 3), st.integers(500, 60_000))
def test_a_small_bright_lesion_is_no_outlier(width, peak):
    spot = peak * np.exp(-0.5 * (np.hypot(*np.ogrid[-50.3:49, -50.2:49]) / (1 + width)) ** 2)
    values = (np.random.default_rng(0).normal(100, 5, spot.shape) + spot).astype(np.uint16)
    assert own_range(values) == (values.min(), values.max())
