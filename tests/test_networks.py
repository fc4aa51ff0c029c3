"""Backbones, and the exactness of the shortcuts."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from conftest import TINY, split_images

import ltmed
from ltmed.models.backbones import create_backbone
from ltmed.models.branches import Branches
from ltmed.models.shortcuts import SmallMapConv, add_shortcuts, for_inference, plain_state

pytestmark = pytest.mark.usefixtures("without_report_page")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18", 32),
        ("resnet18", 64),
        ("resnet18", 40),
        ("torchvision/resnet18", 32),
        ("resnet26d", 32),
        ("resnet8", 8),
    ],
)
def test_shortcuts_keep_outputs_and_training(name, size):
    torch.manual_seed(0)
    plain = create_backbone(name, size, pretrained=False).module.double()
    for parameter in plain.parameters():  # timm starts some scales at 0, which would hide whole branches.
        parameter.data += 0.05 * torch.randn_like(parameter)
    fast = deepcopy(plain)
    add_shortcuts(fast, size)
    assert any(isinstance(module, SmallMapConv) for module in fast.modules())

    images = torch.randn(6, 3, size, size, dtype=torch.float64)
    for network in (plain, fast):
        network.train()(images).square().mean().backward()
        torch.optim.SGD(network.parameters(), 0.01).step()
    torch.testing.assert_close(plain_state(fast), dict(plain.state_dict()))
    folded = for_inference(fast)
    torch.testing.assert_close(folded(images), plain.eval()(images))


@pytest.mark.parametrize(
    "backbone",
    [
        "resnet18",
        "convnext_atto",
        "vit_tiny_patch16_224",
        "mobilenet_v3_small",
        "squeezenet1_1",
        "googlenet",
        "resnet32",
    ],
)
def test_any_backbone_trains_and_reloads(backbone, data, tmp_path):
    options = TINY | {"backbone": backbone, "size": 32, "epochs": 1, "learning_rate": 1e-4, "batch_size": 32}
    ltmed.fit(data, "mislas", out="study", **options).save("model")
    images = split_images(data, "test")
    chances = ltmed.load_model("model").predict(images, raw=True)[data.classes].to_numpy()
    stored = torch.tensor(ltmed.load_study("study").predictions("mislas")["test_logits"])
    np.testing.assert_allclose(chances, stored.softmax(1), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "torchvision/resnet18",
        "convnext_atto",
        "test_vit",
        "mobilenet_v3_small",
        "squeezenet1_1",
        "googlenet",
        "densenet121",
        "swin_t",
        "efficientformer_l1",
    ],
)
def test_experts_split_any_backbone(name):
    size = 224 if name == "efficientformer_l1" else 32
    backbone, images = create_backbone(name, size, pretrained=False).module.eval(), torch.randn(2, 3, size, size)
    branches = Branches(backbone, size, count=2).eval()
    with torch.no_grad():
        torch.testing.assert_close(branches(images), backbone(images).repeat(1, 2), atol=1e-3, rtol=1e-3)
    whole, split = (sum(parameter.numel() for parameter in network.parameters()) for network in (backbone, branches))
    assert whole < split < 2 * whole  # Some blocks are shared, and some are not.


@pytest.mark.parametrize("backbone", ["resnet10t", "test_vit"])
def test_methods_that_work_inside_fit_convolutions_and_tokens(backbone, data):
    options = TINY | {
        "backbone": backbone,
        "size": 32,
        "epochs": 1,
        "learning_rate": 1e-4,
        "batch_size": 56,
        "precision": "bf16",
    }
    study = ltmed.compare(data, "manifold_mixup,bbn,elf,oltr,rsg,cam_sampling,fsa", 1, **options)
    assert study.ranking["seeds"].all()
    for method in ("bbn", "elf", "oltr"):
        model = ltmed.load_model(study.model(method).save("model"))
        chances = model.predict(split_images(data, "test"), raw=True)[data.classes]
        np.testing.assert_allclose(chances, torch.tensor(study.predictions(method)["test_logits"]).softmax(1), atol=0.1)
