"""Every entry of the reference files, through the classes that training uses."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import SHARED
from torch import nn

from ltmed.callbacks import DeferredReweight
from ltmed.losses.objective import objective
from ltmed.recipe import Part

FOLDER = Path(os.environ.get("LTMED_REFERENCE_DIR", SHARED / "reference")).resolve()
# Methods that ltmed does not have. Any other unknown entry fails.
UNWRITTEN = set(
    """sqrt progressive reversed oversample undersample drs effective_number gcl_sampler difficulty class_aware
    cost_sensitive weighted_softmax cb_softmax cb_sigmoid cb_focal logit_adjusted logit_adjust_posthoc pc_softmax
    prior_ce lade vs eql seql seesaw ib range dro_lt pml bce weighted_bce focal_bce asl db manifold_mixup cutmix
    mixsmote sam tde oltr bbn ride sade lfme cbd metasaug simclr supcon moco_v2 byol kcl paco hybrid_psc""".split()  # noqa: SIM905
)
LOSSES = {
    "ce": "cross_entropy",
    "reweight": "cross_entropy",
    "grw": "cross_entropy",
    "drw": "cross_entropy",
    "focal": "focal",
    "balanced_softmax": "balanced_softmax",
    "ldam": "ldam",
    "ldam_drw": "ldam",
    "gcl": "gcl",
    "las": "label_aware_smoothing",
}


def entries():
    if not FOLDER.is_dir() and "LTMED_REFERENCE_DIR" not in os.environ:
        return [pytest.param(None, marks=pytest.mark.skip(reason="needs ../shared/reference or LTMED_REFERENCE_DIR"))]
    unwritten = pytest.mark.xfail(reason="the method is not written", raises=KeyError, strict=True)
    return [
        pytest.param(entry, id=entry["id"], marks=[unwritten] if entry["method"] in UNWRITTEN else [])
        for name in ("losses.json", "models.json")
        for entry in json.loads((FOLDER / name).read_text())
    ]


def as_tensor(name, value):
    is_whole = name in ("labels", "train_labels", "class_counts", "perm", "epoch")
    return torch.tensor(value, dtype=torch.long if is_whole else torch.float64)


def sampler(method, options, inputs):
    counts = inputs["class_counts"]
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    return {"class_probs": Part(method).build(labels=labels, class_counts=counts).class_probabilities()}


def class_weights(method, options, inputs):
    counts = inputs.get("class_counts")
    if method in ("reweight", "grw"):
        power = options.pop("power" if method == "reweight" else "rho")
        return Part("inverse_frequency", power=power).build(class_counts=counts)
    if method in ("drw", "ldam_drw"):
        callback = DeferredReweight(
            options.pop("start_epoch") / 200, Part("effective_number", beta=options.pop("beta"))
        )
        callback.learn = SimpleNamespace(epoch=int(inputs["epoch"]), n_epoch=200)
        callback.start(inputs["labels"], counts)
        return dict(callback.terms()).get("weights", torch.ones(len(counts)))
    return None


def loss(method, options, inputs, mixed=None):
    weights = class_weights(method, options, inputs)
    if "noise_mul" in options:
        options["noise_scale"] = options.pop("noise_mul")
    part = Part(LOSSES[method], **options).build(class_counts=inputs.get("class_counts"))
    part.draw_noise = lambda logits: inputs["noise"]
    name = "cosine" if "cosine" in inputs else "logits"
    scores = inputs[name].requires_grad_()
    value = objective(part, scores * (part.cosine_scale or 1), inputs["labels"], weights, mixed)
    value.backward()
    return {"loss": value, f"grad_{name}": scores.grad, "class_weights": weights} | dict(part.named_buffers())


def mixing(method, options, inputs):
    name, labels = options.pop("loss", "ce"), inputs["labels"]
    own = {key: options.pop(key) for key in ("kappa", "tau") if key in options}
    mixer = Part(method, **own).build(class_counts=inputs.get("class_counts"))
    images = inputs.get("x", torch.zeros(len(labels), dtype=torch.float64))
    share = inputs["lam"] if inputs["lam"].ndim else inputs["lam"].item()
    blended, mixed = mixer.mix(images, labels, share, inputs["perm"])
    return loss(name, options, inputs, mixed) | {"mixed": blended, "label_lam": mixed.share}


def linear(inputs):
    layer = nn.Linear(*reversed(inputs["weight"].shape), dtype=torch.float64)
    layer.load_state_dict({name: inputs[name] for name in ("weight", "bias") if name in inputs}, strict=False)
    return layer


def head(method, options, inputs):
    options.pop("note", None)
    built = Part({"lws": "scaled"}.get(method, method), **options).build(previous=linear(inputs))
    if "gate_weight" in inputs:  # The head learns v times the number of features.
        inputs["gate_weight"] *= inputs["features"].shape[1]
    for name, parameter in built.named_parameters(recurse=False):
        parameter.data = inputs[name].reshape(parameter.shape)
    return {"logits": built(inputs["features"])}


def nearest_mean(method, options, inputs):
    variants = {
        "logits": {},
        "logits_unit_only": {"centred": False},
        "logits_raw": {"centred": False, "unit_length": False},
    }
    previous = nn.Linear(inputs["features"].shape[1], int(inputs["train_labels"].max()) + 1, dtype=torch.float64)
    outputs = {}
    for name, variant in variants.items():
        built = Part("nearest_mean", **variant).build(previous=previous)
        built.fit(inputs["train_features"], inputs["train_labels"])
        outputs[name] = built(inputs["features"])
    return outputs


COMPUTE = (
    dict.fromkeys(["instance", "class_balanced"], sampler)
    | dict.fromkeys(LOSSES, loss)
    | dict.fromkeys(["mixup", "remix"], mixing)
    | dict.fromkeys(["tau_norm", "lws", "disalign"], head)
    | {"ncm": nearest_mean}
)


@pytest.mark.filterwarnings("ignore:A class has no training image")
@pytest.mark.parametrize("entry", entries())
def test_reference(entry):
    compute = COMPUTE[entry["method"]]
    inputs = {name: as_tensor(name, value) for name, value in entry["inputs"].items()}
    outputs = compute(entry["method"], dict(entry["hyperparameters"]), inputs)
    for name, expected in entry["outputs"].items():
        torch.testing.assert_close(outputs[name].double(), as_tensor(name, expected), rtol=1e-5, atol=1e-6, msg=name)
