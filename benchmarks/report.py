"""Time the report of a large made-up study, measure its peak memory, and print a CSV row.

`--out` keeps the page, to see that it reads well.
"""

import argparse
import json
import resource
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

import ltmed
from ltmed.data.longtail import frequency_groups
from ltmed.methods.registry import METHODS
from ltmed.report.page import report_page
from ltmed.study.record import load_study
from ltmed.study.runs import run_folder


def enlarge(folder: Path, methods: int, seeds: int, images: int, classes: int | None = None) -> None:
    """Give a finished study of `erm` many runs, whose predictions are drawn at random."""
    about, generator = json.loads((folder / "study.json").read_text()), np.random.default_rng(0)
    template = shutil.move(run_folder(folder, "erm", 0), folder / "template")
    if classes:
        counts = np.geomspace(1000, 2, classes).round().astype(int)
        names = [f"class {number}" for number in range(classes)]
        about["data"] |= {"classes": names, "groups": frequency_groups(counts).tolist()}
        about["data"]["counts"]["train"] = counts.tolist()
    counts = np.array(about["data"]["counts"]["train"])
    sizes = {"val": images // 2, "test": images}
    labels = {split: generator.choice(len(counts), size, p=counts / counts.sum()) for split, size in sizes.items()}
    hard = {split: generator.normal(size=(size, len(counts))) for split, size in sizes.items()}
    about |= {"seeds": list(range(seeds)), "methods": {name: [] for name in list(METHODS)[:methods]}}
    for split, truth in labels.items():
        about["data"]["counts"][split] = np.bincount(truth, minlength=len(counts)).tolist()
    for method in about["methods"]:
        skill, bias = (
            generator.normal(2.8, 0.1),
            (0.5 if method == "erm" else generator.uniform(0, 0.4)) * np.log(counts),
        )
        for seed in range(seeds):
            record = {"class_weights": generator.normal(size=(len(counts), 64)) * np.exp(bias / 4)[:, None]}
            for split, truth in labels.items():
                logits = hard[split] + bias + generator.normal(0, 0.5, hard[split].shape)
                logits[np.arange(len(truth)), truth] += skill
                record |= {f"{split}_labels": truth, f"{split}_logits": 2 * logits.astype(np.float32)}
            save_file(record, shutil.copytree(template, run_folder(folder, method, seed)) / "predictions.safetensors")
    table = {"label": np.array(about["data"]["classes"])[labels["test"]], "group": np.arange(images), "split": "test"}
    pd.DataFrame(table).to_csv(folder / "split.csv", index=False)
    (folder / "study.json").write_text(json.dumps(about))


def make_study(folder: Path, size: dict[str, int]) -> None:
    """Train a small study, and enlarge it."""
    ltmed.compare("phantom", "erm", 1, out=folder, epochs=10, progress=False)
    enlarge(folder, **size)


def main() -> None:
    """Open the study, compare its methods, and build the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    for name, default in {"methods": 60, "seeds": 5, "images": 10_000, "classes": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = vars(parser.parse_args())
    out = size.pop("out")
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # So that its memory is not counted.
            pool.submit(make_study, Path(folder), size).result()
        one_run = (run_folder(Path(folder), "erm", 0) / "predictions.safetensors").stat().st_size
        started = time.perf_counter()
        page = report_page(load_study(folder))
        row = size | {"seconds": round(time.perf_counter() - started, 1), "mib": round(len(page) / 2**20, 1)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row |= {"one_run_mib": round(one_run / 2**20), "peak_memory_mib": round(peak / 2**20)}
    print(pd.DataFrame([row]).to_csv(index=False), end="")
    if out:
        out.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
