"""The search behind `auto`. It scores validation images alone, and prints a CSV table.

A trial is one run with the logit-adjusted loss, written as options: `size=64,epochs=10,augmentation=varied`.
With `power`, classes are drawn by that power of their counts, and the loss adjusts for what imbalance is left.
Its last epoch is scored, since choosing an epoch on the same images would flatter it.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ltmed.augment import Augmentation
from ltmed.data.dataset import ImageData
from ltmed.data.load import load_data
from ltmed.evaluate.metrics import class_scores, group_scores
from ltmed.models.heads import MeanCosineHead, head_logits
from ltmed.models.network import classifier
from ltmed.options import parse_options
from ltmed.presets import make_settings
from ltmed.recipe import Part, Stage
from ltmed.train.engine import Engine
from ltmed.train.features import extract, frozen_copy
from ltmed.train.hardware import repeatable, resolve_hardware
from ltmed.train.learner import train_stage

HEADS = {"linear": None, "means": Part("mean_cosine", scale=25.0)}
VARIED = Augmentation((1.0, 1.3), 0.03, degrees=180, jitter=0.1, hue=0.02, flips="hv", padding="reflection")
MIRRORINGS = [(), (3,), (2,), (2, 3)]  # Both sets of this search may be mirrored either way.


def run_trial(data: ImageData, trial: str) -> dict[str, Any]:
    """Seconds, and the validation logits of each mirroring under the last and under the averaged weights."""
    options = dict(pair.split("=") for pair in trial.split(","))
    seed, power = int(options.pop("seed", 0)), float(options.pop("power", 1))
    sampler, head = None if power == 1 else Part("sqrt", power=power), HEADS[options.pop("head", "linear")]
    stage = Stage(loss=Part("balanced_softmax", tau=power), sampler=sampler, head=head)
    is_varied = options.pop("augmentation", "") == "varied"
    settings = resolve_hardware(make_settings(parse_options(options), len(data.positions("train"))))
    engine = Engine(data, settings, keeps_record=False)
    engine.augmentation = VARIED if is_varied else engine.augmentation
    loader, started = engine._image_loader(stage), time.perf_counter()
    with repeatable(seed, engine.device):
        network = engine.builder.for_stage(stage, None, engine.labels.cpu(), engine.class_counts)
        encoder = engine.builder.encoder(network)
        if isinstance(network.head, MeanCosineHead):
            engine._fit_first(network.head, encoder)
        model = classifier(encoder, network.head.to(engine.device))
        # It remembers about the last fifth of the steps.
        decay = 1 - 5 / (settings.epochs * len(loader))
        averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
        after_step = lambda: averaged.update_parameters(model)  # noqa: E731
        train_stage(model, loader, replace(stage, head=None), settings, len(data.classes), after_step, lambda *_: None)
    seconds = time.perf_counter() - started

    def views(model: Any, mirrorings: list[Any]) -> Iterator[Tensor]:
        frozen: nn.Module = frozen_copy(model.encoder)
        for sides in mirrorings:
            yield head_logits(model.head, extract(frozen, (images.flip(sides) for images in engine._images("val"))))  # type: ignore[arg-type]

    last, mean = torch.stack(list(views(model, MIRRORINGS))), next(views(averaged.module, MIRRORINGS[:1]))
    return {"seconds": seconds, "last": last.numpy(), "averaged": mean.numpy()}


def average(data: ImageData, logits: np.ndarray, rows: Any = slice(None)) -> float:
    """The validation avg of some rows."""
    return group_scores(class_scores(data.labels("val")[rows], logits[rows]), data.groups)["avg"]


def correction_gain(data: ImageData, logits: np.ndarray) -> float:
    """What a multiple of the log prior gains on one half of the images, when it is chosen on the other."""
    corrected = [logits - tau * np.log(data.counts()) for tau in (0, -0.25, 0.25, -0.5, 0.5)]
    generator, gains = np.random.default_rng(0), []
    for _ in range(50):
        first, second = np.array_split(generator.permutation(len(logits)), 2)
        best = max(corrected, key=lambda candidate: average(data, candidate, first))
        gains.append(average(data, best, second) - average(data, logits, second))
    return float(np.mean(gains))


def main() -> None:
    """Run the trials that `--out` lacks. Trials joined by `+` are scored as an ensemble."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    data = load_data(given.data)
    given.out.mkdir(parents=True, exist_ok=True)
    for number, trials in enumerate(given.trials):
        members = []
        for trial in trials.split("+"):
            if not (file := given.out / f"{data.name},{trial}.npz").exists():
                np.savez(file, **run_trial(data, trial))
            members.append(np.load(file))
        last, averaged = (np.mean([member[name] for member in members], axis=0) for name in ("last", "averaged"))
        row = {"data": data.name, "trial": trials, "seconds": sum(member["seconds"] for member in members)}
        row |= {"avg": average(data, last[0]), "averaged": average(data, averaged)}
        row |= {"mirrored": average(data, last.mean(0)), "correction_gain": correction_gain(data, last.mean(0))}
        for name, logits in {"auc": last[0], "averaged_auc": averaged, "mirrored_auc": last.mean(0)}.items():
            chances = torch.tensor(logits).double().softmax(1).numpy()
            areas = roc_auc_score(data.labels("val"), chances, multi_class="ovr", average=None)
            row[name] = group_scores(100 * areas, data.groups)["avg"]
        print(pd.DataFrame([row]).round(2).to_csv(index=False, header=not number), end="", flush=True)


if __name__ == "__main__":
    main()
