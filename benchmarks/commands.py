"""Whole commands with their start-up: `predict` against fastai's, and a finished study run again."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastai.vision import all as vision
from PIL import Image
from torch import nn

from benchmarks.job import Job
from ltmed.data.load import load_data
from ltmed.deploy.model import load_model

# What the installed `ltmed` command runs. A plain checkout has no such command.
LTMED = [sys.executable, "-c", "import sys; from ltmed.cli import main; sys.exit(main())"]
# It imports no more of fastai than the exported Learner needs.
FASTAI = """import sys, pathlib, pandas
from fastai.learner import load_learner
learn, files = load_learner("export.pkl"), sorted(pathlib.Path(sys.argv[1]).iterdir())
chances = learn.get_preds(dl=learn.dls.test_dl(files, bs=256, num_workers=int(sys.argv[2])))[0]
pandas.DataFrame(chances.numpy(), files).to_csv("fastai.csv")"""


def _best_seconds(commands: dict[str, list[list[str]]], folder: Path) -> dict[str, float]:
    """Each contestant's fastest command, over two turns."""
    best = dict.fromkeys(commands, float("inf"))
    for name, command in 2 * [(name, command) for name, choices in commands.items() for command in choices]:
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        best[name] = min(best[name], time.perf_counter() - started)
    return best


def _export_learner(folder: Path, job: Job, classes: int) -> None:
    """An untrained head predicts as fast as a trained one."""
    files = sorted((folder / "10000").iterdir())[:200]
    labels = [number % classes for number in range(len(files))]
    loaders = vision.ImageDataLoaders.from_lists(folder, files, labels, item_tfms=vision.Resize(job.size))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))
    vision.vision_learner(loaders, job.backbone, custom_head=head).export()


def command_rows(job: Job) -> Iterator[dict[str, Any]]:
    """Prediction runs on the CPU, from PNG files to a CSV file."""
    data = load_data(job.data)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for count in (1, 10_000):
            (folder / str(count)).mkdir()
            for number in range(count):
                pixels = data.source.pixels(number % len(data.source.table))
                Image.fromarray(pixels.squeeze()).save(folder / str(count) / f"{number}.png")
        study = [*LTMED, "compare", job.data, "--preset=quick", f"--epochs={job.epochs}", "--out=study"]
        subprocess.run(study, cwd=folder, check=True, capture_output=True)
        yield {
            "work": "core, 3 seeds, again",
            "contestant": "ltmed",
            "seconds": _best_seconds({"": [study]}, folder)[""],
        }

        load_model(folder / "study").export_onnx(folder / "model.onnx")
        _export_learner(folder, job, len(data.classes))
        for images in ("1", "10000"):
            commands = {"stock fastai": [[sys.executable, "-c", FASTAI, images, workers] for workers in "02"]}
            for contestant, model in {"ltmed": "study", "ltmed with ONNX": "model.onnx"}.items():
                commands[contestant] = [[*LTMED, "predict", model, images, "--out=ltmed.csv"]]
            times = _best_seconds(commands, folder)
            for contestant, seconds in times.items():
                row = {"work": f"predict on {int(images):,}", "contestant": contestant, "precision": "fp32"}
                yield row | {"seconds": seconds, "ratio": times["stock fastai"] / seconds}
