"""ltmed through its public calls, with the baselines' network, batch and augmentation."""

import json
from typing import Any
from unittest.mock import patch

from benchmarks.costs import COSTS, Stopwatch
from benchmarks.job import Job, average_recall, split_images
from ltmed import workflow
from ltmed.data.dataset import ImageData
from ltmed.train.engine import Engine


def _options(job: Job) -> dict[str, Any]:
    shared = {"preset": "quick", "backbone": job.backbone, "batch_size": job.batch_size, "augmentation": "monica"}
    return shared | {name: getattr(job, name) for name in ("size", "epochs", "device", "precision")}


def fit(data: ImageData, job: Job) -> float:
    """Plain training, and its test avg."""
    # Reading files for the first time is part of the work.
    model = workflow.fit(
        job.data if isinstance(data.source.images, list) else data,
        "erm",
        seed=job.seed,
        progress=False,
        **_options(job),
    )
    names = model.to(job.device).predict(split_images(data, "test"))["prediction"]
    return average_recall(data, data.labels("test"), names.map(data.classes.index).to_numpy())


def compare(data: ImageData, job: Job) -> None:
    """The core comparison with three seeds, report and model included."""
    workflow.compare(data, "core", seeds=3, out="study", progress=False, **_options(job))


def step_shares(data: ImageData, job: Job) -> dict[str, float]:
    """The percentage of a stage that goes to bare training steps, in a study that scores the test set in each epoch."""
    watch, held_out = Stopwatch(), Stopwatch()
    features = Engine._features

    def evaluate(*arguments: Any) -> Any:
        before, result = watch.passes, held_out.timed(features)(*arguments)
        evaluated.append(watch.passes - before)
        return result

    evaluated: list[float] = []
    with watch.installed(), patch.object(Engine, "_features", evaluate):
        study = workflow.compare(data, "erm", seeds=1, out="study", progress=False, **_options(job))
    total, passes = json.loads((study.stage_folder("erm", 0) / COSTS).read_text())
    steps = passes - sum(evaluated)
    return {
        "steps, of the training epochs": 100 * steps / (total - held_out.passes),
        "steps, of the stage with its validation and test passes": 100 * steps / total,
    }
