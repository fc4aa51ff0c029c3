"""One scale for deep files whose values have units, and each image's own for the others."""

import json

import numpy as np
import pytest
from conftest import write_dicom
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ltmed import LtmedError, read_image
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


@given(st.floats(0.6, 3), st.integers(500, 60_000))
def test_a_small_bright_lesion_is_no_outlier(width, peak):
    spot = peak * np.exp(-0.5 * (np.hypot(*np.ogrid[-50.3:49, -50.2:49]) / (1 + width)) ** 2)
    values = (np.random.default_rng(0).normal(100, 5, spot.shape) + spot).astype(np.uint16)
    assert own_range(values) == (values.min(), values.max())
