"""What `predict` says without options: probabilities that hold, and a flag on images that it should not answer."""

import shutil

import numpy as np
import pytest
from conftest import TINY, blobs, shared, split_images
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

import ltmed
from ltmed.data.images import read_image, to_square
from ltmed.data.phantom import draw_cells
from ltmed.evaluate.appearance import as_images, describe_images, fit_appearance, is_blank, looks_foreign
from ltmed.evaluate.calibration import _misfit, fit_calibration
from ltmed.evaluate.novelty import usual_limit


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    """A study whose classes are 3 to 2 in the data and 10 to 1 in training. Its source file is gone."""
    folder = tmp_path_factory.mktemp("cut")
    images, labels = blobs([600, 400])
    np.savez(folder / "data.npz", images=images, labels=labels)
    data = ltmed.load_data(folder / "data.npz", ratio=10)
    ltmed.fit(data, "erm", out=folder / "study", **TINY)
    (folder / "data.npz").unlink()
    return ltmed.load_study(folder / "study"), data


def test_probabilities_fit_the_prevalence_before_the_cut(cut):
    model, images = cut[0].model(), split_images(cut[1], "test")
    table = model.predict(images)
    assert list(table.attrs["prevalence"].values()) == pytest.approx([0.6, 0.4])
    assert table[model.classes[1]].mean() == pytest.approx(0.4, abs=0.06)
    assert model.predict(images, raw=True)[model.classes[1]].mean() < 0.3
    assert "before any cut" in model.card and f"| {model.classes[1]} | 40 |" in model.card


def test_a_cut_study_without_a_stored_prevalence_takes_that_of_validation(cut):
    study = ltmed.load_study(cut[0].folder)
    del study.about["data"]["prevalence"]
    table = study.model().predict(split_images(cut[1], "test"))
    assert list(table.attrs["prevalence"].values()) == pytest.approx([0.6, 0.4])
    assert "among the validation images" in study.model().card


def test_a_model_flags_another_kind_of_image_and_few_of_its_own(cut):
    model, own = cut[0].model(), split_images(cut[1], "test")
    flagged = model.predict(own)["unfamiliar"].groupby(cut[1].labels("test")).mean()
    assert flagged.max() < 0.05
    np.testing.assert_allclose(100 * flagged, model.description["detector"]["flagged"], atol=0.1)
    for other in (draw_cells(np.zeros(50, int), np.random.default_rng(0)), own[..., :1]):
        assert model.predict(other)["unfamiliar"].mean() >= 0.95
    assert not [name for name, tensor in model.weights.items() if cut[1].counts().sum() in tensor.shape]


def test_a_handful_of_validation_images_sets_no_threshold():
    images, labels = blobs([12, 12])
    np.savez("few.npz", images=images, labels=labels)
    model = ltmed.fit("few.npz", "erm", **TINY | {"epochs": 1})
    assert model.description["detector"]["threshold"] is None
    assert model.predict([images[0], 0 * images[0], images[0, ..., :1]])["unfamiliar"].tolist() == [False, True, True]


def test_a_damaged_appearance_file_is_named(cut):
    folder = shutil.copytree(cut[0].folder, "copy")
    (study := ltmed.load_study(folder)).folder.joinpath("appearance.safetensors").write_bytes(b"damaged")
    with pytest.raises(ltmed.LtmedError, match="appearance.safetensors"):
        study.model()


@given(
    colour=st.tuples(*[st.integers(0, 255)] * 3),
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    side=st.integers(8, 64),
    channels=st.sampled_from([1, 3]),
)
def test_any_flat_colour_is_blank_until_something_is_drawn_on_it(colour, shape, side, channels):
    square = to_square(np.full((*shape, 3), colour, np.uint8), side, channels)
    marked = square.copy()
    marked[side // 3, side // 3] ^= 128
    assert is_blank(as_images(np.stack([square, marked]))).tolist() == [True, False]


def test_real_modalities_are_told_apart_without_the_help_of_their_aspect_ratios():
    described = {}
    for name in ("ham10000", "odir5k", "nih_cxr_1000"):
        files = np.random.default_rng(0).permutation(sorted(shared(f"data/{name}/images").iterdir()))[:900]
        squares = [to_square(pixels[:, : len(pixels)], 32, 3) for pixels in map(read_image, files)]
        described[name] = [describe_images(part) for part in np.split(as_images(np.stack(squares)), [600, 700])]
    for name, (training, validation, _) in described.items():
        arrays = fit_appearance(training, np.arange(600), validation)
        for other, (*_, test) in described.items():
            flagged = looks_foreign(test, arrays).mean()
            assert flagged < 0.05 if other == name else flagged >= 0.95


@pytest.mark.parametrize("count", [15, 100, 5000])
def test_a_threshold_flags_few_and_ignores_two_strays(count):
    generator = np.random.default_rng(0)
    samples, fresh = generator.lognormal(0, 0.2, (50, count)), generator.lognormal(0, 0.2, 20_000)
    assert 0.002 < np.mean([(fresh > usual_limit(sample)).mean() for sample in samples]) < 0.02
    assert np.median([usual_limit(np.append(sample, [1e3, 1e4])) / usual_limit(sample) for sample in samples]) < 1.3


@given(seed=st.integers(0, 1000), rare=st.integers(1, 2), is_multi=st.booleans())
def test_a_rare_classs_validation_images_do_not_decide_the_calibration(seed, rare, is_multi):
    generator, counts = np.random.default_rng(seed), np.array([700, 280, 7 * rare])
    classes = np.repeat([0, 1, 2], [100, 40, rare])
    logits = 2 * (2 * np.eye(3)[classes] - 1 + generator.normal(size=(len(classes), 3)))
    labels, spoilt = np.eye(3, dtype=int)[classes] if is_multi else classes, logits.copy()
    spoilt[-rare:, 2] = -1000
    fits = [fit_calibration(labels, values, counts) for values in (logits, spoilt)]
    np.testing.assert_allclose(*(fit.chances(logits) for fit in fits))
    # Nor does one confident mistake in a common class set the temperature.
    spoilt[0, 0] = -1000
    assert fit_calibration(labels, spoilt, counts).temperature == pytest.approx(fits[0].temperature, rel=0.25)


@pytest.mark.parametrize("is_multi", [False, True])
def test_the_calibrations_gradient_is_that_of_its_loss(is_multi):
    generator = np.random.default_rng(0)
    truth = generator.integers(-1, 2, (6, 3)) if is_multi else np.eye(3)[generator.integers(0, 3, 6)]
    logits, shares = 3 * generator.normal(size=18), np.array([0.6, 0.3, 0.1])
    measured = approx_fprime(logits, lambda values: _misfit(values.reshape(6, 3), truth, shares, is_multi, 0.1)[0])
    gradient = _misfit(logits.reshape(6, 3), truth, shares, is_multi, 0.1)[1]
    np.testing.assert_allclose(gradient.ravel(), measured, atol=1e-5)


@pytest.mark.parametrize("scale", [0.02, 1, 500])
def test_calibration_finds_any_scale_of_logits(scale):
    generator = np.random.default_rng(0)
    labels = generator.choice(3, 5000, p=[0.7, 0.25, 0.05])
    logits = 1.5 * (1.5 * np.eye(3)[labels] + generator.normal(size=(5000, 3)))
    fitted = fit_calibration(labels, scale * logits, np.array([700, 250, 50]))
    np.testing.assert_allclose([fitted.temperature / scale, *3 * fitted.assumed], 1, rtol=0.15)
