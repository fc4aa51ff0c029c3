"""What every contestant is given, and what it gives back."""

from dataclasses import dataclass

import numpy as np

from ltmed.data.dataset import ImageData
from ltmed.evaluate.metrics import class_recalls, group_scores

BACKBONE = "resnet18.tv_in1k"
BATCH_SIZE = 128


@dataclass(frozen=True)
class Job:
    """One fit. `precision` is that of the contestant; `workers` matters to the baselines alone."""

    size: int
    epochs: int
    seed: int
    device: str
    precision: str
    workers: int = 0


def split_images(data: ImageData, split: str) -> list[np.ndarray]:
    """A split's decoded images. The baselines get them in memory, so they pay for no file access."""
    return [data.source.pixels(row).squeeze() for row in data.table.index[data.positions(split)]]


def average_recall(data: ImageData, labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean of head, medium and tail recall."""
    return group_scores(class_recalls(labels, predictions, len(data.classes)), data.groups)["avg"]
