"""Time loading against fastai's loader, and show how time and memory grow with the number of images.

Every measurement runs in a fresh process on generated JPEG files, and the clock starts after imports.
"""

import argparse
import io
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import numpy as np
import pandas as pd
from fastai.vision import all as vision
from PIL import Image

from ltmed.data.load import load_data
from ltmed.data.store import decode
from ltmed.workflow import fit

SIZE = 224


def write_jpegs(root: Path, count: int, width: int, height: int) -> None:
    """Distinct pictures with the grain, and so the file size, of photographs."""
    generator = np.random.default_rng(0)
    grain = generator.normal(0, 4, (height, width, 3)).astype(np.int16)
    for number in range(count):
        coarse = Image.fromarray(generator.integers(20, 235, (12, 16, 3), np.uint8)).resize((width, height))
        file = io.BytesIO()
        Image.fromarray((np.asarray(coarse) + grain).clip(0, 255).astype(np.uint8)).save(file, "jpeg", quality=90)
        (folder := root / f"class {number % 7 % 4}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(file.getvalue())


def fastai_pass(root: Path, workers: int) -> None:
    """Every image once through a stock loader."""
    multiprocessing.set_start_method("fork", force=True)  # Spawned workers would slow the baseline.
    items = vision.get_image_files(root)
    images = vision.Datasets(items, [[vision.PILImage.create]])
    for _ in vision.TfmdDL(images, bs=16, num_workers=workers, after_item=[vision.Resize(SIZE), vision.ToTensor()]):
        pass


def load(root: Path) -> None:
    """Every image checked, split and in the store."""
    decode(load_data(root, size=SIZE), SIZE)


def train(root: Path) -> None:
    """One epoch of a very small network, so that the data's share shows."""
    fit(root, "erm", size=SIZE, epochs=1, backbone="lcnet_035", pretrained=False, batch_size=64, progress=False)


def _timed(work: Callable[[Path], None], root: Path) -> dict[str, float]:
    own_memory = [0]

    def watch() -> None:  # The usual peak counts mapped files too, which the system may drop at will.
        while True:
            own_memory.append(int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]))
            time.sleep(0.1)

    os.environ["LTMED_CACHE"] = str(root.with_name("cache"))
    Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work(root)
    return {"seconds": time.perf_counter() - started, "own_mib": max(own_memory) / 1024}


def measure(work: Callable[[Path], None], root: Path) -> dict[str, float]:
    """Seconds, and the peak of the memory that is not a mapped file."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, work, root).result()


def camera_rows(count: int) -> Iterator[dict[str, Any]]:
    """12-megapixel files. `ratio` is the time of fastai's faster worker count over the row's."""
    with TemporaryDirectory() as folder:
        write_jpegs(root := Path(folder, "images"), count, 4000, 3000)
        passes = [measure(partial(fastai_pass, workers=workers), root) for workers in (0, os.cpu_count() or 1)]
        rows = {"fastai, one pass": min(passes, key=lambda row: row["seconds"])}
        rows |= {f"ltmed, {turn} load": measure(load, root) for turn in ("first", "second")}
    for name, row in rows.items():
        yield {"work": name, "images": count, **row, "ratio": rows["fastai, one pass"]["seconds"] / row["seconds"]}


def scale_rows(count: int, trains: bool) -> Iterator[dict[str, Any]]:
    """A tenth of `count`, then `count`. `ratio` is the row's time over that for the tenth."""
    seconds = []
    for images in (count // 10, count):
        with TemporaryDirectory() as folder:
            write_jpegs(root := Path(folder, "images"), images, SIZE, SIZE)
            first = measure(load, root)
            row = measure(train, root) if trains else first
        seconds.append(row["seconds"])
        work = "second load and one epoch" if trains else "first load"
        yield {"work": work, "images": images, **row, "ratio": seconds[-1] / seconds[0]}


def main() -> None:
    """Run the measurement that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["camera", "load", "train"])
    parser.add_argument("--images", type=int, help="default: 200 for camera, and otherwise 100,000")
    arguments = parser.parse_args()
    work, images = arguments.work, arguments.images
    rows = camera_rows(images or 200) if work == "camera" else scale_rows(images or 100_000, work == "train")
    print(pd.DataFrame(rows).round(2).to_csv(index=False), end="")


if __name__ == "__main__":
    main()
