"""The detectors against pytorch-ood, and a study against unknown images."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY, split_images, write_folder, write_images
from pytorch_ood import detector as theirs
from scipy.optimize import minimize_scalar

import ltmed
from ltmed import LtmedError
from ltmed.evaluate.calibration import fit_temperature
from ltmed.evaluate.ood import fit_detectors, odin


@pytest.fixture(scope="module")
def problem():
    """Features with unequal spreads, a fitted linear head, and images both near and far."""
    generator = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(6000) % 4, 2 * torch.randn(4, 12, generator=generator)
    features = centres[labels] + torch.randn(6000, 12, generator=generator) * torch.linspace(0.5, 3, 12)
    head = torch.nn.Linear(12, 4).requires_grad_(False)
    head.load_state_dict({"weight": centres / 4, "bias": -centres.square().sum(1) / 8})
    fresh = centres[labels[:400]] + torch.randn(400, 12, generator=generator) * torch.linspace(0.2, 4, 400)[:, None]
    return features, labels, head, fresh


@pytest.mark.parametrize("name", ["msp", "temperature", "energy", "mahalanobis", "vim", "knn", "openmax", "odin"])
def test_a_detector_agrees_with_pytorch_ood(name, problem):
    features, labels, head, fresh = problem
    logits, is_right = head(features), head(features).argmax(1) == labels

    def loss(temperature):  # Their own fit stops short of the minimum.
        return torch.nn.functional.cross_entropy(logits.double() / temperature, labels).item()

    expected = {
        "msp": lambda: theirs.MaxSoftmax(head)(fresh),
        "temperature": lambda: theirs.MaxSoftmax(head, t=minimize_scalar(loss, bounds=(0.1, 9)).x)(fresh),
        "energy": lambda: theirs.EnergyBased(head)(fresh),
        # Theirs is half the distance, under the scatter matrix and not its mean.
        "mahalanobis": lambda: (
            2 * 6000 * theirs.Mahalanobis(None).fit_features(features, labels).predict_features(fresh)
        ),
        "vim": lambda: (
            theirs.ViM(None, 6, head.weight, head.bias).fit_features(features, labels).predict_features(fresh)
        ),
        "knn": lambda: theirs.KNN(None, k=50).fit_features(features, labels).predict_features(fresh),
        "openmax": lambda: theirs.OpenMax(head).fit_logits(logits[is_right], labels[is_right])(fresh),
        "odin": lambda: theirs.ODIN(head, eps=0.1, temperature=10)(fresh),
    }[name]()
    temperature = fit_temperature(labels.numpy(), logits.numpy())
    ours = fit_detectors(features.numpy(), logits.numpy(), labels.numpy(), head.weight.numpy(), temperature)
    found = odin(head, fresh, 10, 0.1) if name == "odin" else ours[name](fresh.numpy(), head(fresh).numpy())
    # Shrinkage and their iterative fit account for the looser bounds.
    tolerance = {"mahalanobis": 0.05, "openmax": 0.01}.get(name, 1e-3)
    np.testing.assert_allclose(found, expected.detach(), rtol=tolerance, atol=tolerance)


def stripes(count):
    images = np.zeros((count, 16, 16, 3), np.uint8)
    images[:, :, ::2, 0] = np.linspace(200, 255, count)[:, None, None]
    return images


def test_a_study_and_its_model_notice_other_images(study, data):
    stored, live = (study.ood(stripes(30), given, "erm").loc["erm"] for given in (None, data))
    assert len(live) == 9 and live.loc[["mahalanobis", "vim", "knn"], "auroc"].min() > 95
    pd.testing.assert_frame_equal(stored, live.drop("odin"), atol=0.5)
    model = ltmed.load_model(study.model("erm").save("model"))
    assert model.predict(stripes(30))["unfamiliar"].all()
    assert model.predict(split_images(data, "train"))["unfamiliar"].mean() < 0.05
    with pytest.raises(LtmedError, match="not the study's data"):
        study.ood(stripes(30), ltmed.load_data("phantom"))


def test_held_out_classes_take_no_part_and_are_scored_as_unknown(archive, data):
    rest = ltmed.load_data(archive, hold_out="=1+1")
    assert rest.classes == ["<b>rare</b>", "common", "$x_$"] and len(rest.held_out.table) == 30
    assert np.bincount(rest.source.labels).tolist() == [12, 100, 18]
    assert not set(rest.held_out.table["digest"]) & set(rest.table["digest"])
    table = pd.read_csv(ltmed.compare(rest, "erm", 1, **TINY).folder / "ood.csv")
    assert len(table) == 9 and table["auroc"].between(0, 100).all()
    with pytest.raises(LtmedError, match="Did you mean 'common'"):
        ltmed.load_data(archive, hold_out="comon")


def test_an_image_of_a_held_out_class_stays_out_of_the_unlabelled_pool(tmp_path):
    write_folder(tmp_path / "labelled", {"a": 20, "b": 20, "unknown": 5})
    pool = write_images(tmp_path / "pool", ["new.png"], (16, 16, 3))
    (pool / "copy.png").write_bytes(next((tmp_path / "labelled/unknown").iterdir()).read_bytes())
    data = ltmed.load_data("labelled", hold_out="unknown", unlabelled="pool")
    assert data.unlabelled.table["image"].tolist() == ["new.png"]
