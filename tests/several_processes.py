"""A small study to run alone and under a launcher: `several_processes.py OUT METHODS`."""

import os
import sys

import numpy as np

import ltmed


def train(out, methods):
    data = ltmed.load_data("pooled.npz", ratio=10, unlabelled="leftover")
    # A few steps of SGD keep rounding small, so that it cannot hide a real difference.
    options = {"preset": "demo", "size": 8, "epochs": 2, "batch_size": 64, "optimizer": "sgd", "learning_rate": 0.003}
    options |= {"device": "cpu", "precision": "fp32", "progress": False}
    if methods == "fit":
        np.save(f"{out}-{os.environ.get('RANK', 0)}", ltmed.fit(data, "crt", **options).weights["head.weight"])
    else:
        ltmed.compare(data, methods, 1, out=out, **options)


if __name__ == "__main__":
    train(*sys.argv[1:])
