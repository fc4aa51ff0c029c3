"""Frozen and adapted backbones, hub networks, and `auto` with its budget."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import TINY, differing, split_images, stages
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save_file
from torch.nn.functional import normalize

import ltmed
from ltmed import LtmedError
from ltmed.methods.registry import METHODS
from ltmed.models import layout
from ltmed.models.adapters import with_adapters, with_lora
from ltmed.models.backbones import create_backbone, starting_backbone
from ltmed.models.layers import trace_blocks
from ltmed.models.network import Encoder, to_float
from ltmed.models.shortcuts import for_inference
from ltmed.options import OPTIONS, parse_options, with_config
from ltmed.presets import PRESETS
from ltmed.recipe import FEATURES
from ltmed.train import budget, snapshots
from ltmed.train.engine import Engine

pytestmark = pytest.mark.usefixtures("without_report_page")

SMALL_VIT = TINY | {"backbone": "test_vit", "size": 32, "epochs": 2, "learning_rate": 1e-3}


def assert_reloads(study, method, data):
    model = ltmed.load_model(study.model(method, 0).save("model"))
    recorded = model.chances(study.predictions(method)["test_logits"])
    np.testing.assert_allclose(model.predict(split_images(data, "test"), raw=True)[data.classes], recorded, atol=1e-3)
    return model


def test_one_pass_over_the_images_serves_every_method_and_seed(data, monkeypatch):
    passes, features = [], Engine._features
    monkeypatch.setattr(Engine, "_features", lambda *given: passes.append(given[2]) or features(*given))
    monkeypatch.setattr(Engine, "_image_loader", None)
    monkeypatch.setattr(Engine, "_augmented_views", None)
    options = TINY | {"preset": "probe", "backbone": "resnet8", "size": 16, "epochs": 2}
    study = ltmed.compare(data, ["all", "gcl:mixing=none"], 2, **options)
    assert passes == [("train", "val", "test")] and not study.results["error"].any()
    assert {"crt", "lift", "linear_probe", "balms"} < set(study.ranking.index)
    assert "cannot train on frozen features" in study.about["left_out"] and "mixup" in study.about["left_out"]
    assert not np.array_equal(*(study.predictions("erm", seed)["test_logits"] for seed in (0, 1)))
    assert_reloads(study, "lift", data)
    with pytest.raises(LtmedError, match="mislas cannot train on frozen features. Use --preset adapt"):
        ltmed.fit(data, "mislas", **options)


def test_the_pass_over_the_images_shows_progress(data):
    steps, settings = [], replace(PRESETS["demo"], batch_size=16, device="cpu", precision="fp32")
    Engine(data, settings).run(FEATURES, 0, [], Path("stage"), lambda: steps.append(1))
    assert len(steps) == 112 // 16


def test_a_probes_seed_does_not_depend_on_the_other_seeds(data):
    study = ltmed.compare(data, "linear_probe", 2, **TINY)
    alone = ltmed.fit(data, "linear_probe", seed=1, out="alone", **TINY)
    torch.testing.assert_close(alone.weights, study.model("linear_probe", 1).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tuning", "backbone", "trained"),
    [
        ("lora", "test_vit", {"down", "up"}),
        ("lora", "resnet8", {"down", "up", "running_mean", "running_var", "num_batches_tracked"}),
        ("adapters", "test_vit", {"down", "up", "norm", "scale"}),
    ],
)
def test_only_the_adapters_train(tuning, backbone, trained, data):
    options = SMALL_VIT | {"tuning": tuning, "backbone": backbone}
    study = ltmed.compare(data, "lift,lift:learning_rate=0.5,mislas,ride", 1, **options)
    fast, slow = (stages(study, name)[0].tensors("backbone") for name in ("lift", "lift_learning_rate_0p5"))
    assert (moved := differing(fast, slow)) and all(trained & set(name.split(".")[-2:]) for name in moved)
    for method in ("lift", "mislas", "ride"):
        model = assert_reloads(study, method, data)
    if backbone == "test_vit":
        assert ltmed.load_model(study.model("lift").export_onnx("lift.onnx")).classes == model.classes


@pytest.mark.parametrize(("name", "size"), [("test_vit", 32), ("eva02_tiny_patch14_224", 28), ("convnext_atto", 32)])
def test_lora_reaches_the_output_and_merges_exactly(name, size):
    backbone, images = with_lora(create_backbone(name, size, False).module.eval()), torch.rand(2, 3, size, size)
    before = backbone(images)
    for weight in (weight for weight in backbone.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.05)
    assert not torch.allclose(backbone(images), before, atol=1e-4)
    torch.testing.assert_close(for_inference(backbone)(images), backbone(images))


def test_lora_leaves_the_keys_alone():
    attention = with_lora(torch.nn.MultiheadAttention(8, 2), rank=2)
    change = attention.parametrizations.in_proj_weight
    change[0].up.data.normal_()
    ranks = torch.linalg.matrix_rank((attention.in_proj_weight - change.original).view(3, 8, 8), atol=1e-5)
    assert ranks.tolist() == [2, 0, 2]


def test_an_adapter_lies_beside_the_mlp():
    adapted = with_adapters(create_backbone("test_vit", 32, False).module.eval()).blocks[0]
    block, tokens = adapted.block, torch.randn(2, 5, 64)
    adapted.up.weight.data.normal_()
    stream = tokens + block.ls1(block.attn(block.norm1(tokens)))
    expected = block(tokens) + adapted.up(adapted.down(adapted.norm(stream)).relu())
    torch.testing.assert_close(adapted(tokens), expected)


def test_adapters_refuse_a_convolutional_network_before_training(data):
    with pytest.raises(LtmedError, match="Use --tuning lora"):
        ltmed.compare(data, "erm", 1, out="study", tuning="adapters", **TINY)
    assert not Path("study").exists()


def test_lift_starts_as_a_classifier_of_class_means(data):
    model = ltmed.fit(data, "lift", **SMALL_VIT | {"learning_rate": 1e-12, "epochs": 1})
    features = torch.tensor(model.features_and_logits(model.squares(list(split_images(data, "train"))))[0])
    means = torch.stack([features[data.labels("train") == label].mean(0) for label in range(4)])
    torch.testing.assert_close(model.weights["head.weight"], normalize(means), atol=1e-4, rtol=0)


def save_timm(folder):
    model = timm.create_model("test_vit", depth=2, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models.save_for_hf(model, folder, model_args={"depth": 2}, safe_serialization=True)
    return model.blocks[1].mlp.fc1.weight


def save_transformers(folder):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    (model := ViTModel(ViTConfig(image_size=64, patch_size=8, **sizes), add_pooling_layer=False)).save_pretrained(
        folder
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1, 0.2, 0.3], "image_std": [1] * 3}))
    return next(weight for weight in model.parameters() if weight.shape == (24, 16))


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_a_hub_backbone_trains_and_loads_without_its_source(save, data, tmp_path, monkeypatch):
    weight, written = save(folder := tmp_path / "weights"), []
    monkeypatch.setattr(snapshots, "save_file", lambda content, draft, facts: written.append(draft.touch()))
    study = ltmed.compare(data, "lift", 1, **SMALL_VIT | {"backbone": folder, "pretrained": True, "tuning": "lora"})
    assert written, "An epoch left nothing to resume from."
    shutil.rmtree(folder)
    model = assert_reloads(study, "lift", data)
    assert str(tmp_path) not in json.dumps(model.description) + study.report
    assert model.description["preprocessing"]["mean"] == [0.1, 0.2, 0.3]
    assert any(torch.equal(weight, stored) for stored in model.weights.values())


def save_small(folder, kind, processor=None, **settings):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(kind, image_size=28, patch_size=14, **sizes, **settings)
    (model := transformers.AutoModel.from_config(config)).save_pretrained(folder)
    processor = processor or {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def seen_pixels(module, size):
    images = torch.randn(1, 3, size, size, requires_grad=True)
    features = module.eval()(images)
    (features * torch.randn_like(features)).sum().backward()
    return int(images.grad.abs().sum((0, 1)).count_nonzero())


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "test_convnext", "dinov2", "ijepa", "clip_vision_model"])
def test_a_network_of_patches_sees_every_pixel(name):
    if is_saved := name in ("dinov2", "ijepa", "clip_vision_model"):
        save_small("weights", name)
    name = str(Path("weights").resolve()) if is_saved else name
    assert seen_pixels(starting_backbone(name, 38, is_saved).module, 38) == 38**2
    # A model that was saved without `enlarged_to` is built as it was trained.
    assert seen_pixels(create_backbone(name, 38, is_saved).module, 38) in (28**2, 32**2, 36**2)


def test_a_size_of_whole_patches_changes_nothing():
    assert [starting_backbone(name, 32, False).config for name in ("test_vit", "resnet10t")] == [None, None]


def test_an_enlarged_backbone_trains_reloads_and_has_blocks(data):
    study = ltmed.compare(data, "lift,ride", 1, **SMALL_VIT | {"size": 24, "epochs": 1, "tuning": "adapters"})
    for method in ("ride", "lift"):
        model = assert_reloads(study, method, data)
    assert model.description["backbone_config"] == {"enlarged_to": 32}
    assert len(trace_blocks(model.network, torch.rand(2, 3, 24, 24))) == 6


@pytest.mark.parametrize("kind", ["ijepa", "vit"])
def test_patches_are_averaged_only_without_a_class_token(kind, tmp_path):
    images = torch.randn(2, 3, 28, 28)
    tokens = save_small(tmp_path, kind)(images).last_hidden_state
    backbone = starting_backbone(str(tmp_path), 28, True)
    torch.testing.assert_close(backbone.module(images), tokens.mean(1) if kind == "ijepa" else tokens[:, 0])
    stored_earlier = {key: backbone.config[key] for key in ("transformers", "mean", "std")}
    torch.testing.assert_close(create_backbone(str(tmp_path), 28, True, stored_earlier).module(images), tokens[:, 0])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_normalize": False},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 2},
    ],
)
def test_pixels_are_normalised_as_the_processor_does(settings, tmp_path):
    from transformers import ViTImageProcessor

    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6], "do_resize": False} | settings
    save_small(tmp_path, "vit", settings)
    pixels = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8)
    expected = ViTImageProcessor(**settings)(list(pixels.numpy()), return_tensors="pt")["pixel_values"]
    backbone = starting_backbone(str(tmp_path), 28, True)._replace(module=torch.nn.Identity())
    torch.testing.assert_close(Encoder(backbone, 28)(to_float(pixels)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("renamed", "is_refused"),
    [("", True), (".1.", True), ("cls_token", True), ("pooler", False), ("mask_token", False)],
)
def test_a_checkpoint_must_hold_every_weight_that_is_used(renamed, is_refused, tmp_path):
    save_small(tmp_path, "dinov2" if renamed == "mask_token" else "vit")
    weights = load(Path("model.safetensors").read_bytes())
    assert any(renamed in key for key in weights)
    save_file(
        {f"student.{key}" if renamed in key else key: value for key, value in weights.items()}, "model.safetensors"
    )
    with pytest.raises(LtmedError, match="would be random") if is_refused else nullcontext():
        starting_backbone(str(tmp_path), 28, True)


def test_a_device_without_channels_last_never_meets_it(data, monkeypatch):
    monkeypatch.setattr(layout, "_WITHOUT_CHANNELS_LAST", {"cpu"})  # As MPS is.
    layouts, batch_norm = [], torch.nn.functional.batch_norm
    monkeypatch.setattr(
        torch.nn.functional,
        "batch_norm",
        lambda maps, *rest, **more: layouts.append(maps.is_contiguous()) or batch_norm(maps, *rest, **more),
    )
    ltmed.fit(data, "erm", **TINY | {"epochs": 1, "size": 8})
    assert layouts and all(layouts)
    assert to_float(torch.zeros(2, 4, 4, 3, dtype=torch.uint8)).is_contiguous()


@pytest.mark.parametrize(("text", "seconds"), [(90, 90), ("90s", 90), ("1.5 Min", 90), ("2h", 7200)])
def test_a_budget_is_a_time(text, seconds):
    assert parse_options({"budget": text}) == {"budget": seconds}


@pytest.mark.parametrize("text", ["soon", "-5m", "1s", "10 days", "nan", True])
def test_anything_else_is_no_budget(text):
    with pytest.raises(LtmedError, match="such as 90s"):
        parse_options({"budget": text})


@given(st.integers(60, 20_000), st.integers(8, 500), st.integers(100, 20_000), st.sampled_from([1, 2, 4]))
def test_a_plan_fits_its_budget_and_more_time_never_shrinks_the_images(seconds, side, images, views):
    workload = budget.Workload(side, images, images // 7, views)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "time_an_image", lambda settings: 4e-7 * settings.size**2)
        short, long = (
            budget.plan_budget(PRESETS["auto"], {"budget": time}, workload) for time in (seconds, 2 * seconds)
        )
    assert 0 < short["epochs"] * images * 4e-7 * short["size"] ** 2 < seconds
    assert short["size"] <= long["size"] <= max(32, budget.LARGEST_ZOOM * side)


def test_fit_defaults_to_auto_and_keeps_its_plan_when_the_machine_changes(data, monkeypatch):
    options = {"backbone": "resnet8", "device": "cpu", "precision": "fp32", "progress": False, "budget": "10s"}
    monkeypatch.setattr(budget, "time_an_image", lambda settings: 0.02)
    first = ltmed.fit(data, out="study", **options)
    settings = ltmed.load_study("study").about["settings"]
    assert first.description["method"] == settings["preset"] == "auto"
    assert (settings["size"], settings["epochs"]) == (32, 3)  # 8.5 s, less 0.7 at the end, in epochs of 2.5.
    monkeypatch.setattr(budget, "time_an_image", lambda settings: 1.0)
    torch.testing.assert_close(ltmed.fit(data, out="study", **options).weights, first.weights, rtol=0, atol=0)
    with pytest.raises(LtmedError, match="budget is too short"):
        ltmed.fit(data, **options)
    with pytest.raises(LtmedError, match="Leave out --preset or --budget"):
        ltmed.fit(data, preset="quick", **options)


def test_a_step_is_timed_without_changing_the_users_random_numbers():
    before = torch.get_rng_state()
    settings = replace(PRESETS["demo"], device="cpu", precision="fp32")
    assert budget.time_an_image(settings) > 0 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("flips", ["none", "h", "hv"])
def test_auto_mirrors_only_as_the_data_allows(flips, archive):
    data = ltmed.load_data(archive, flips=flips)
    model, images = ltmed.load_model(ltmed.fit(data, **TINY).save("model")), split_images(data, "test")
    for flip, axis in {"h": 2, "v": 1}.items():
        same = np.allclose(model.logits(images), model.logits(np.flip(images, axis).copy()), atol=1e-4)
        assert same == (flip in flips)


def test_a_tuned_auto_still_follows_the_data_and_shows_its_evidence(archive):
    data = ltmed.load_data(archive, flips="h")
    for method in ("auto:learning_rate=0.5", METHODS["auto"].tuned("slow", learning_rate=0.5)):
        assert ltmed.fit(data, method, **TINY | {"epochs": 1}).description["bodies"][0]["options"] == {"flips": "h"}
    study = ltmed.compare(data, "auto,linear_probe:learning_rate=0.5/1", 1, **TINY)
    mistakes = ltmed.explore_mistakes(study, data, "auto", 0)
    next(cell for cell in mistakes.children[0].children if hasattr(cell, "click") and not cell.disabled).click()
    assert len(mistakes.shown)


def test_the_later_of_a_budget_and_a_preset_wins():
    Path("settings.ini").write_text("[ltmed]\npreset = quick\nepochs = 3\nseeds = 2")
    assert with_config({"budget": "1m"}, OPTIONS, None) == {"budget": 60, "seeds": 2}
    Path("settings.ini").write_text("[ltmed]\nbudget = 1m")
    assert with_config({"preset": "quick"}, OPTIONS, None) == {"preset": "quick"}
