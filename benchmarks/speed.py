"""Time ltmed against stock fastai and a MONICA-style loop, side by side, and print a CSV table.

Every measurement runs in a fresh process. The clock starts after imports, with the data in memory and the
device awake, and covers building the network, training, choosing the checkpoint and scoring the test set.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from PIL import Image
from scipy.stats import ttest_ind

from benchmarks import contestant, monica_loop, stock_fastai
from benchmarks.commands import command_rows
from benchmarks.job import Job
from ltmed.data.dataset import ImageData
from ltmed.data.load import load_data
from ltmed.errors import look_up
from ltmed.methods.registry import select_methods
from ltmed.presets import PRESETS
from ltmed.train.hardware import resolve_hardware

BASELINES = {"stock fastai": stock_fastai.fit, "MONICA loop": monica_loop.fit}
Work = Callable[[ImageData, Job], Any]


def _timed(work: Work, job: Job) -> dict[str, Any]:
    multiprocessing.set_start_method("fork", force=True)  # Spawned loader workers would slow the baselines.
    data = load_data(job.data, size=job.size)
    torch.nn.Conv2d(3, 3, 3).to(job.device)(torch.zeros(1, 3, 8, 8, device=job.device)).sum().backward()
    with TemporaryDirectory() as empty, chdir(empty):  # Where there is no finished stage to reuse.
        started = time.perf_counter()
        result = work(data, job)
        seconds = time.perf_counter() - started
    return {"seconds": seconds, "result": result, "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def measure(work: Work, job: Job) -> dict[str, Any]:
    """Seconds, result and the main process's peak memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([module.__name__ for module in (contestant, monica_loop, stock_fastai)])
    with ProcessPoolExecutor(1, context) as pool:
        measured = pool.submit(_timed, work, job).result()
    print(work.__module__, job, measured, file=sys.stderr, flush=True)
    return measured


def baseline_job(work: Work, job: Job) -> Job:
    """`job` with the fastest worker count. On a CPU the baselines run as published, in fp32."""
    cores = os.cpu_count() or 1
    counts = {0, cores} if job.device == "cpu" else {cores // 4, cores // 2, cores}
    trials = [
        replace(job, workers=count, precision="fp32" if job.device == "cpu" else job.precision) for count in counts
    ]
    epochs = 1 if job.device == "cpu" else 3  # A GPU's first epoch is mostly the workers' start.
    return min(trials, key=lambda trial: measure(work, replace(trial, epochs=epochs))["seconds"])


def fit_rows(job: Job, seeds: int) -> Iterator[dict[str, Any]]:
    """One erm fit. Contestants take turns within each seed, so that a slow spell of the machine hits them all."""
    entries = {name: (work, baseline_job(work, job)) for name, work in BASELINES.items()}
    entries["ltmed"] = (contestant.fit, job)
    runs = [
        {"name": name} | measure(work, replace(its_job, seed=seed))
        for seed in range(seeds)
        for name, (work, its_job) in entries.items()
    ]
    if job.device == "cpu" and job.precision != "fp32":
        entries["ltmed in fp32"] = (contestant.fit, replace(job, precision="fp32"))
        runs.append({"name": "ltmed in fp32"} | measure(contestant.fit, entries["ltmed in fp32"][1]))
    by_name = dict(list(pd.DataFrame(runs).groupby("name", sort=False)))
    fastest = min(by_name[name]["seconds"].mean() for name in BASELINES)
    for name, table in by_name.items():
        its_job = entries[name][1]
        row = {
            "work": f"erm, {job.backbone[:8]}, {job.size} px, {job.epochs} epochs",
            "contestant": name,
            "precision": its_job.precision,
        }
        row |= {"seconds": table["seconds"].mean(), "ratio": fastest / table["seconds"].mean()}
        row |= {"avg": table["result"].mean(), "avg_sd": table["result"].std(), "peak_mib": table["peak_mib"].max()}
        if name in BASELINES:
            lower = ttest_ind(by_name["ltmed"]["result"], table["result"], equal_var=False, alternative="less")
            row |= {"p_ltmed_lower": lower.pvalue}
        yield row


def comparison_rows(job: Job) -> Iterator[dict[str, Any]]:
    """The core comparison. ltmed runs it whole; the baseline's time is added up from each kind of stage."""
    loop_job = baseline_job(monica_loop.fit, job)
    cost = measure(monica_loop.time_stages, loop_job)["result"]
    recipes = select_methods(["core"])
    # The baseline shares first stages as we do, and its mixing and losses are taken to be free.
    total = len({str(recipe.stages[0]) for recipe in recipes}) * job.epochs * cost["network"]
    for stage in (stage for recipe in recipes for stage in recipe.stages[1:]):
        total += stage.epoch_count(job.epochs) * cost["head"] or cost["held_out_pass"]
    total += cost["training_pass"]  # For the class means.
    total *= 3
    work = f"core, 3 seeds, {job.size} px, {job.epochs} epochs"
    row = {"work": work, "contestant": "MONICA loop", "precision": loop_job.precision}
    yield row | {"seconds": total, "ratio": 1.0}
    for precision in dict.fromkeys([job.precision, loop_job.precision]):
        ours = measure(contestant.compare, replace(job, precision=precision))
        row = {"work": work, "contestant": "ltmed" if precision == job.precision else "ltmed in fp32"}
        yield row | {"precision": precision, "seconds": ours["seconds"], "ratio": total / ours["seconds"]}


def jpeg_rows(job: Job, seeds: int) -> Iterator[dict[str, Any]]:
    """ResNet-50 at 224 px, on some of the images saved as JPEG files of 450 px. A CPU takes few."""
    data, share = load_data(job.data), 1 if job.device == "cpu" else 16
    with TemporaryDirectory() as folder:
        for split, count in {"train": 128 * share, "val": 24 * share, "test": 40 * share}.items():
            labels = data.labels(split)
            turns = pd.Series(labels).groupby(labels).cumcount().to_numpy()  # One of each class, then the next.
            rows = data.table.index[data.positions(split)][turns.argsort(kind="stable")[:count]]
            for row in rows:
                (place := Path(folder, split, str(data.source.labels[row]))).mkdir(parents=True, exist_ok=True)
                Image.fromarray(data.source.pixels(row).squeeze()).resize((450, 450)).save(place / f"{row}.jpg")
        batch_size = 16 if job.device == "cpu" else 128
        yield from fit_rows(
            replace(job, size=224, backbone="resnet50.a1_in1k", batch_size=batch_size, data=folder), seeds
        )


def share_rows(job: Job) -> Iterator[dict[str, Any]]:
    """How much of a stage is the network's own arithmetic. Processor time says nothing of that on a GPU."""
    for name, share in measure(contestant.step_shares, job)["result"].items() if job.device == "cpu" else ():
        yield {"work": name, "contestant": "ltmed", "precision": job.precision, "percent": share}


def main() -> None:
    """Run the measurements that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help="any of: fit32 fit64 fit224 share comparison commands")
    parser.add_argument("--data", default="blood")
    parser.add_argument("--epochs", type=int, help="in place of each work's own number")
    parser.add_argument("--seeds", type=int, default=3, help="for the fits")
    given = parser.parse_args()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check makes CUDA unusable after a fork.
    os.environ["LTMED_CACHE"] = "off"
    hardware = resolve_hardware(PRESETS["quick"])

    def job(size: int, cpu_epochs: int) -> Job:
        epochs = given.epochs or (cpu_epochs if hardware.device == "cpu" else 10)
        return Job(size, epochs, 0, hardware.device, hardware.precision, data=given.data)

    works = {
        "fit32": fit_rows(job(32, 4), given.seeds),
        "fit64": fit_rows(job(64, 2), given.seeds),
        "fit224": jpeg_rows(job(224, 3), given.seeds),
        "share": share_rows(job(32, 10)),
        "comparison": comparison_rows(job(32, 2)),
        "commands": command_rows(job(32, 1)),
    }
    columns = [
        "work",
        "contestant",
        "precision",
        "seconds",
        "ratio",
        "percent",
        "avg",
        "avg_sd",
        "p_ltmed_lower",
        "peak_mib",
    ]
    print(",".join(columns))
    for row in (row for name in given.works or works for row in look_up("work", name, works)):
        print(pd.DataFrame([row], columns=columns).round(3).to_csv(index=False, header=False), end="", flush=True)


if __name__ == "__main__":
    main()
