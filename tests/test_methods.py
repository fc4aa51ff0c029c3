"""One set of checks for every method in the registry, then the mechanisms of the core methods."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import LONGER, REPOSITORY, TINY, differing, shared, split_images, stages

import ltmed
from ltmed.methods.registry import CORE, METHODS, select_methods
from ltmed.presets import Settings
from ltmed.train import snapshots
from ltmed.train.engine import Engine

FIXTURES = {"single-label": ("every", "pooled"), "multi-label": ("findings_study", "findings")}
every_method = pytest.mark.parametrize(
    ("task", "method"), [(task, recipe.id) for task in FIXTURES for recipe in select_methods(["all"], task)]
)


@pytest.fixture
def trained(task, request):
    """The study of all methods for a task, and its data."""
    return [request.getfixturevalue(name) for name in FIXTURES[task]]


@pytest.mark.parametrize("task", FIXTURES)
def test_no_method_fails_or_is_another_under_a_new_name(task, trained):
    logits = {method: torch.tensor(trained[0].predictions(method)["test_logits"]) for method, _ in trained[0].runs}
    assert list(logits) == [recipe.id for recipe in select_methods(["all"], task)]
    assert not [pair for pair in combinations(logits, 2) if torch.allclose(logits[pair[0]], logits[pair[1]], atol=1e-4)]


def test_an_alias_is_its_method_and_trains_nothing_more(data):
    aliases = {name: recipe.same_as for name, recipe in METHODS.items() if recipe.same_as}
    study = ltmed.compare(data, [*aliases, *aliases.values()], 1, **TINY | {"epochs": 1})
    assert all(
        study.runs[alias, 0]["stage_keys"] == study.runs[name, 0]["stage_keys"] for alias, name in aliases.items()
    )


@pytest.mark.parametrize("method", CORE)
def test_alone_it_gives_the_same_numbers_as_in_a_study(method, study, data):
    alone = ltmed.fit(data, method, seed=1, **TINY)
    torch.testing.assert_close(alone.weights, study.model(method, 1).weights, rtol=0, atol=0)


@every_method
def test_resumed_alone_after_every_epoch_it_repeats_exactly(task, method, trained, monkeypatch):
    study, data = trained
    *earlier, last = stages(study, method)
    saved, save = [], snapshots.Snapshots.save

    def save_and_stop(snapshot, epoch):
        save(snapshot, epoch)
        saved.append(epoch)
        raise KeyboardInterrupt

    monkeypatch.setattr(snapshots.Snapshots, "save", save_and_stop)
    engine, chain = Engine(data, Settings(**study.about["settings"])), select_methods([method], task)[0].stages
    for _ in range(LONGER["epochs"] * 3):  # Stopped after every epoch.
        with suppress(KeyboardInterrupt):
            resumed = engine.run(chain[-1], 0, earlier, Path(last.folder.name), lambda: None)
            break
    assert (
        saved == list(range(1, chain[-1].epoch_count(LONGER["epochs"])))
        and resumed.facts["history"] == last.facts["history"]
    )
    for name in ("head", "logits"):
        torch.testing.assert_close(resumed.tensors(name), last.tensors(name), rtol=0, atol=0)


@every_method
def test_a_reloaded_model_gives_the_recorded_predictions(task, method, trained):
    study, data = trained
    model = ltmed.load_model(study.model(method, 0).save("model"))
    recorded = model.chances(study.predictions(method)["test_logits"])
    np.testing.assert_allclose(model.predict(split_images(data, "test"), raw=True)[data.classes], recorded, atol=1e-3)


# The epochs, of five, from which on the deferred part of a method's last stage acts.
SWITCHES = dict.fromkeys(["ib", "gistnet", "imbalance_cyclegan"], 3) | dict.fromkeys(
    ["drs", "drw", "ldam_drw", "remix_drw", "ride", "ride_distilled", "elf", "rsg", "m2m", "metasaug"], 5
)


@every_method
def test_the_checkpoint_is_the_best_allowed_one_on_validation(task, method, trained):
    history = trained[0].history(method)
    allowed = history[(history["stage"] == history["stage"].max()) & (history["epoch"] >= SWITCHES.get(method, 1))]
    (chosen,) = allowed[allowed["chosen"]].itertuples()
    (row,) = trained[0].results.query("method == @method").itertuples()
    assert chosen.val_avg == allowed["val_avg"].max()
    assert (row.val_avg, row.avg) == pytest.approx((chosen.val_avg, chosen.test_avg))


def test_every_method_is_taught_and_every_published_name_is_mapped():
    registry, names = (
        (REPOSITORY / "nbs" / page).read_text() for page in ("api/methods/registry.ipynb", "names.ipynb")
    )
    assert not [name for name, recipe in METHODS.items() if f"`{name}`" not in (names if recipe.same_as else registry)]
    published = pd.read_csv(shared("reference/published.csv"))["method"].unique()
    assert not [name for name in published if name not in names]


@pytest.mark.parametrize("method", ["crt", "lws", "tau_norm", "ncm", "disalign"])
def test_second_stages_share_the_plain_backbone(method, study):
    (plain,), (first, second) = stages(study, "erm"), stages(study, method)
    assert first.folder == plain.folder and second.facts["backbone_stage"] == plain.folder.name


@pytest.mark.parametrize(("method", "head_moves"), [("lws", False), ("disalign", False), ("mislas", True)])
def test_only_the_intended_values_train(method, head_moves, study):
    first, second = (stage.tensors("head") for stage in stages(study, method))
    assert (not torch.equal(first["weight"], second["inner.weight"])) == head_moves
    assert (second["scales"] != 1).all()


def test_mislas_shifts_statistics_and_no_parameter(study):
    moved = differing(*(stage.tensors("backbone") for stage in stages(study, "mislas")))
    assert {name.rpartition(".")[2] for name in moved} == {"running_mean", "running_var", "num_batches_tracked"}


def test_class_means_come_from_the_unaugmented_training_set(study, data):
    images = split_images(data, "train")
    network = study.model("ncm", 0).network
    features = network.encoder(torch.tensor(images).permute(0, 3, 1, 2) / 255)
    unit = torch.nn.functional.normalize(features - features.mean(0))
    means = torch.stack([unit[data.labels("train") == label].mean(0) for label in range(4)])
    torch.testing.assert_close(network.head.means, means, atol=1e-4, rtol=0)


def test_rebalancing_finds_the_tail_that_plain_training_misses():
    found = ltmed.compare("phantom", "erm,resample,crt", 1, device="cpu", progress=False).ranking
    assert found.loc["erm", "head"] > 80 and found.loc["erm", "tail"] < 55
    assert (found["tail"].drop("erm") > found.loc["erm", "tail"] + 10).all()


@pytest.mark.parametrize(
    "options", [{"precision": "bf16"}, {"preset": "cifar", "backbone": "resnet8"}, {"batch_size": 4096}]
)
def test_other_settings_train(options, data):
    study = ltmed.compare(data, "erm,gcl", 1, **TINY | options | {"epochs": 6})
    assert study.ranking["seeds"].tolist() == [1, 1]
    losses = study.history("erm")["loss"]
    assert losses.iloc[-1] < losses.iloc[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "backbone"),
    [("bf16", "resnet18"), ("fp16", "resnet18"), ("fp32", "resnet32"), ("bf16", "vit_tiny_patch16_224")],
)
def test_cuda_repeats_exactly(precision, backbone, data):
    options = TINY | {"device": "cuda", "precision": precision, "backbone": backbone, "size": 64, "learning_rate": 1e-3}
    first, second = (ltmed.compare(data, "core", 1, out=out, **options) for out in "ab")
    for method in first.ranking.index:
        assert np.array_equal(first.predictions(method)["test_logits"], second.predictions(method)["test_logits"])
    assert len(ltmed.load_model("a").to("cuda").predict(data.source.images[:3])) == 3
