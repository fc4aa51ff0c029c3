"""ltmed through its public calls, with the baselines' network, batch and augmentation."""

from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.job import BACKBONE, BATCH_SIZE, Job
from ltmed import workflow
from ltmed.data.dataset import ImageData
from ltmed.study.record import load_study


def _options(job: Job) -> dict[str, Any]:
    shared = {"preset": "quick", "backbone": BACKBONE, "batch_size": BATCH_SIZE, "augmentation": "monica"}
    return shared | {name: getattr(job, name) for name in ("size", "epochs", "device", "precision")}


def fit(data: ImageData, job: Job) -> float:
    """Plain training, and its test avg."""
    with TemporaryDirectory() as folder:
        workflow.fit(data, "erm", seed=job.seed, out=folder, progress=False, **_options(job))
        return load_study(folder).results["avg"].item()


def compare(data: ImageData, job: Job) -> None:
    """The core comparison with one seed, report and model included."""
    with TemporaryDirectory() as folder:
        workflow.compare(data, "core", seeds=1, out=folder, progress=False, **_options(job))
