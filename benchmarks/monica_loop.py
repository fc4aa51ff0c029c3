"""Baseline: a plain PyTorch loop that follows the recipe of the MONICA benchmark (Ju et al. 2024).

It keeps the per-image Pillow transforms, Adam at a constant 3e-4, and validation in every epoch. Its test pass
in every epoch is kept only against `compare`, which makes one too. It drops what would only slow it down or
spoil it: the image-by-image tally with its device synchronisation, loaders that restart in every epoch, and
BatchNorm left in evaluation mode from epoch 2.
"""

import time
from copy import deepcopy
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from torchvision import transforms

from benchmarks.job import Job, average_recall, split_images
from ltmed.data.dataset import ImageData


class Images(Dataset):
    """One split, transformed image by image."""

    def __init__(self, data: ImageData, split: str, size: int, augment: bool) -> None:
        self.images, self.labels = split_images(data, split), data.labels(split)
        steps = [transforms.Resize((size, size))]
        if augment:
            steps = [
                transforms.Resize((round(size * 264 / 224),) * 2),
                transforms.RandomCrop(size),
                transforms.RandomHorizontalFlip(0.5 * ("h" in data.flips)),
                transforms.RandomVerticalFlip(0.5 * ("v" in data.flips)),
                transforms.RandomRotation(10),
                transforms.ColorJitter(0.2, 0.2, 0.2, 0.2),
            ]
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        picture = Image.open(image) if isinstance(image, str) else Image.fromarray(image)
        return self.transform(picture.convert("RGB")), self.labels[index]


class Loop:
    """A network and its loaders."""

    def __init__(self, data: ImageData, job: Job) -> None:
        torch.manual_seed(job.seed)
        self.data, self.job = data, job
        self.model: Any = timm.create_model(job.backbone, pretrained=True, num_classes=len(data.classes)).to(job.device)
        self.plain = {split: self._loader(split, augment=False) for split in ("train", "val", "test")}

    def _loader(self, split: str, augment: bool, **options: Any) -> DataLoader:
        images, workers = Images(self.data, split, self.job.size, augment), self.job.workers
        return DataLoader(images, self.job.batch_size, num_workers=workers, persistent_workers=workers > 0, **options)

    def _forward(self, images: Tensor) -> Tensor:
        with torch.autocast(self.job.device, torch.bfloat16, enabled=self.job.precision == "bf16"):
            return self.model(images.to(self.job.device))

    @torch.no_grad()
    def score(self, split: str) -> float:
        """The avg of one pass over a split."""
        self.model.eval()
        predictions = torch.cat([self._forward(images).argmax(1) for images, _ in self.plain[split]])
        return average_recall(self.data, self.data.labels(split), predictions.cpu().numpy())

    def train(self, frozen: bool = False, track_test: bool = True) -> None:
        """Train the network, or only its head on balanced batches. Keep the best epoch."""
        weights = (1 / self.data.counts()[self.data.labels("train")]).tolist()
        sampler = WeightedRandomSampler(weights, len(weights)) if frozen else None
        loader = self._loader("train", augment=True, sampler=sampler, shuffle=not frozen, drop_last=True)
        self.model.requires_grad_(not frozen).get_classifier().requires_grad_()
        optimizer = torch.optim.Adam([weight for weight in self.model.parameters() if weight.requires_grad], 3e-4)
        best_validation = -1.0
        for _ in range(self.job.epochs):
            self.model.train(not frozen)
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(self._forward(images).float(), labels.to(self.job.device)).backward()
                optimizer.step()
            if track_test:
                self.score("test")
            if (validation := self.score("val")) > best_validation:
                best_validation, best_state = validation, deepcopy(self.model.state_dict())
        self.model.load_state_dict(best_state)


def fit(data: ImageData, job: Job) -> float:
    """Plain training, and its test avg."""
    loop = Loop(data, job)
    loop.train(track_test=False)
    return loop.score("test")


def time_stages(data: ImageData, job: Job) -> dict[str, float]:
    """Seconds for an epoch of each kind of stage, and for the passes of the methods that do not train."""
    loop = Loop(data, job)
    actions = {
        "network": (loop.train, job.epochs),
        "head": (lambda: loop.train(frozen=True), job.epochs),
        "held_out_pass": (lambda: loop.score("val") + loop.score("test"), 1),
        "training_pass": (lambda: loop.score("train"), 1),
    }
    seconds = {}
    for name, (action, epochs) in actions.items():
        started = time.perf_counter()
        action()
        seconds[name] = (time.perf_counter() - started) / epochs
    return seconds
