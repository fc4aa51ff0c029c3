"""Baseline: fastai as its tutorials use it, with a plain linear head so that the parameters match."""

from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

import numpy as np
from fastai.vision import all as vision
from torch import nn

from benchmarks.job import Job, average_recall, split_images
from ltmed.data.dataset import ImageData
from ltmed.data.splits import SPLITS

WIDTHS = {"resnet18.tv_in1k": 512, "resnet50.a1_in1k": 2048}


def fit(data: ImageData, job: Job) -> float:
    """Train with validation in every epoch, and give the test avg of the best one."""
    vision.set_seed(job.seed)
    images = [image for split in SPLITS for image in split_images(data, split)]
    labels = [int(label) for split in SPLITS for label in data.labels(split)]
    test_start = len(images) - len(data.labels("test"))
    # The strengths of the other two, which change every image. By default fastai spares a quarter, at the same cost.
    augmentations = vision.aug_transforms(
        do_flip="h" in data.flips,
        flip_vert="v" in data.flips,
        max_rotate=10,
        min_zoom=264 / 224,
        max_zoom=264 / 224,
        max_lighting=0.2,
        max_warp=0,
        p_affine=1,
        p_lighting=1,
        xtra_tfms=[vision.Saturation(0.2, p=1), vision.Hue(0.2, p=1)],
    )
    block = vision.DataBlock(
        blocks=(vision.ImageBlock, vision.CategoryBlock),
        get_x=lambda row: images[row],
        get_y=lambda row: labels[row],
        splitter=vision.IndexSplitter(range(len(data.labels("train")), test_start)),
        item_tfms=vision.Resize(job.size),
        batch_tfms=augmentations,
    )
    loaders = block.dataloaders(list(range(test_start)), bs=job.batch_size, num_workers=job.workers, device=job.device)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[job.backbone], len(data.classes)))
    score = vision.AccumMetric(
        lambda truth, guess: average_recall(data, truth, guess), dim_argmax=-1, to_np=True, invert_arg=True, name="avg"
    )
    with TemporaryDirectory() as folder:
        learn = vision.vision_learner(loaders, job.backbone, custom_head=head, metrics=score, path=folder)
        learn.unfreeze()
        if job.precision == "bf16":
            learn.to_bf16()
        with learn.no_bar(), learn.no_logging(), redirect_stdout(None):
            learn.fit_one_cycle(job.epochs, 1e-3, cbs=vision.SaveModelCallback(monitor="avg", comp=np.greater))
            test = loaders.test_dl(list(range(test_start, len(images))), num_workers=job.workers)
            predictions = learn.get_preds(dl=test)[0].argmax(1).numpy()
    return average_recall(data, data.labels("test"), predictions)
