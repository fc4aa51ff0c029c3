"""Time the report of a large made-up study, and print a CSV row. `--out` keeps the page, to see that it reads well."""

import argparse
import json
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from ltmed.methods.registry import METHODS
from ltmed.report.page import report_page
from ltmed.study.record import load_study
from ltmed.study.runs import run_folder
from ltmed.workflow import compare


def enlarge(folder: Path, methods: int, seeds: int, images: int) -> None:
    """Give a finished study of `erm` many runs, whose predictions are drawn at random."""
    about, generator = json.loads((folder / "study.json").read_text()), np.random.default_rng(0)
    template = shutil.move(run_folder(folder, "erm", 0), folder / "template")
    counts = np.array(about["data"]["counts"]["train"])
    sizes = {"val": images // 2, "test": images}
    labels = {split: generator.choice(len(counts), size, p=counts / counts.sum()) for split, size in sizes.items()}
    hard = {split: generator.normal(size=(size, len(counts))) for split, size in sizes.items()}
    about |= {"seeds": list(range(seeds)), "methods": {name: [] for name in list(METHODS)[:methods]}}
    about["data"]["counts"] |= {split: np.bincount(values).tolist() for split, values in labels.items()}
    for method in about["methods"]:
        skill, bias = (
            generator.normal(2.8, 0.1),
            (0.5 if method == "erm" else generator.uniform(0, 0.4)) * np.log(counts),
        )
        for seed in range(seeds):
            record = {"class_weights": generator.normal(size=(len(counts), 64)) * np.exp(bias / 4)[:, None]}
            for split, truth in labels.items():
                logits = (
                    skill * np.eye(len(counts))[truth]
                    + hard[split]
                    + bias
                    + generator.normal(0, 0.5, hard[split].shape)
                )
                record |= {f"{split}_labels": truth, f"{split}_logits": 2 * logits.astype(np.float32)}
            save_file(record, shutil.copytree(template, run_folder(folder, method, seed)) / "predictions.safetensors")
    table = {"label": np.array(about["data"]["classes"])[labels["test"]], "group": np.arange(images), "split": "test"}
    pd.DataFrame(table).to_csv(folder / "split.csv", index=False)
    (folder / "study.json").write_text(json.dumps(about))


def main() -> None:
    """Open the study, compare its methods, and build the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    out, size = parser.parse_args().out, {"methods": 60, "seeds": 5, "images": 10_000}
    with TemporaryDirectory() as folder:
        compare("phantom", "erm", 1, out=folder, epochs=10, progress=False)
        enlarge(Path(folder), **size)
        started = time.perf_counter()
        page = report_page(load_study(folder))
        row = size | {"seconds": round(time.perf_counter() - started, 1), "mib": round(len(page) / 2**20, 1)}
    print(pd.DataFrame([row]).to_csv(index=False), end="")
    if out:
        out.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
