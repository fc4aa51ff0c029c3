"""What every contestant is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ltmed.data.dataset import ImageData
from ltmed.evaluate.metrics import class_recalls, group_scores


@dataclass(frozen=True)
class Job:
    """One fit. `precision` is that of the contestant; `workers` matters to the baselines alone."""

    size: int
    epochs: int
    seed: int
    device: str
    precision: str
    workers: int = 0
    backbone: str = "resnet18.tv_in1k"
    batch_size: int = 128
    data: str = "blood"


def split_images(data: ImageData, split: str) -> list[Any]:
    """A split's files, or its images if they come from an archive. The baselines then pay for no file access."""
    images = [data.source.images[row] for row in data.table.index[data.positions(split)]]
    return [image if isinstance(image, str) else image.squeeze() for image in images]


def average_recall(data: ImageData, labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean of head, medium and tail recall."""
    return group_scores(class_recalls(labels, predictions, len(data.classes)), data.groups)["avg"]
