"""ltmed through its public calls, with the baselines' network, batch and augmentation."""

from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.job import BACKBONE, BATCH_SIZE, Job, average_recall, split_images
from ltmed import workflow
from ltmed.data.dataset import ImageData


def _options(job: Job) -> dict[str, Any]:
    shared = {"preset": "quick", "backbone": BACKBONE, "batch_size": BATCH_SIZE, "augmentation": "monica"}
    return shared | {name: getattr(job, name) for name in ("size", "epochs", "device", "precision")}


def fit(data: ImageData, job: Job) -> float:
    """Plain training, and its test avg."""
    model = workflow.fit(data, "erm", seed=job.seed, progress=False, **_options(job))
    names = model.to(job.device).predict(split_images(data, "test"))["prediction"]
    return average_recall(data, data.labels("test"), names.map(data.classes.index).to_numpy())


def compare(data: ImageData, job: Job) -> None:
    """The core comparison with one seed, report and model included."""
    with TemporaryDirectory() as folder:
        workflow.compare(data, "core", seeds=1, out=folder, progress=False, **_options(job))
