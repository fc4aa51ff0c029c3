"""Measure the search for near copies on real images: what it finds, whom it joins wrongly, and what it costs.

It takes a folder with ham10000/, odir5k/ and nih_cxr_1000/. Every third patient or lesion, in the
order of their ids, served to choose the thresholds, and `accuracy` leaves those out. Times are CPU time,
so run it with OMP_NUM_THREADS=1.
"""

import argparse
import io
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps

from ltmed.data.copies import match_thumbnails
from ltmed.data.likeness import thumbnail
from ltmed.data.load import load_data
from ltmed.data.store import decode

# The table, its column of images, their suffix, and its column of patients or lesions.
SETS = {
    "ham10000": ("metadata.csv", "image_id", ".jpg", "lesion_id"),
    "odir5k": ("labels.csv", "filename", "", "patient_id"),
    "nih_cxr_1000": ("labels.csv", "Image Index", "", "Patient ID"),
}
LABELS = {"ham10000": "dx", "odir5k": "eye_label", "nih_cxr_1000": "View Position"}
Row = dict[str, Any]


def saved(picture: Image.Image, quality: int) -> Image.Image:
    """The picture after a round trip through JPEG."""
    picture.save(file := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(file)


def lit(picture: Image.Image, factor: float) -> Image.Image:
    """The picture with its brightness multiplied."""
    return ImageEnhance.Brightness(picture).enhance(factor)


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "saved at quality 60": lambda picture: saved(picture, 60),
    "shrunk to 80%": lambda picture: ImageOps.scale(picture, 0.8),
    "shrunk to 50%": lambda picture: ImageOps.scale(picture, 0.5),
    "stretched to 224x224": lambda picture: picture.resize((224, 224)),
    "cropped to the central square": lambda picture: ImageOps.fit(picture, (min(picture.size),) * 2),
    "mirrored": ImageOps.mirror,
    "turned by 90 degrees": lambda picture: picture.rotate(90, expand=True),
    "turned by 8 degrees": lambda picture: picture.rotate(-8),
    "turned by 15 degrees": lambda picture: picture.rotate(15, Image.Resampling.BILINEAR),
    "20% brighter": lambda picture: lit(picture, 1.2),
    "30% darker": lambda picture: lit(picture, 0.7),
    "mirrored and turned and brighter and shrunk": lambda picture: ImageOps.scale(
        lit(ImageOps.mirror(picture).rotate(5, Image.Resampling.BILINEAR), 1.1), 0.8
    ),
}
# These change what the frame shows, which the search does not look for.
REFRAMINGS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "cropped by 5% on each side": lambda picture: ImageOps.crop(picture, (picture.width // 20, picture.height // 20)),
    "turned by 8 degrees on a larger canvas": lambda picture: picture.rotate(8, expand=True),
}


def listing(root: Path, name: str) -> pd.DataFrame:
    """Each image's path and patient."""
    file, image, suffix, patient = SETS[name]
    table = pd.read_csv(root / name / file)
    paths = [root / name / "images" / f"{stem}{suffix}" for stem in table[image]]
    return pd.DataFrame({"path": paths, "patient": pd.factorize(table[patient], sort=True)[0]})


def thumbnail_of(path: Path, edit: Callable[[Image.Image], Image.Image] | None = None) -> np.ndarray:
    """The thumbnail of a file, or of an edited copy that was saved at quality 85."""
    with Image.open(path) as file:
        picture = file.convert("RGB")
    return thumbnail(np.asarray(saved(edit(picture), 85) if edit else picture))


def accuracy_rows(root: Path) -> Iterator[Row]:
    """Strangers are counted first. Then images get one copy each, and all are searched together."""
    for name in SETS:
        table = listing(root, name).query("patient % 3 > 0").reset_index(drop=True)
        originals, count = np.stack([thumbnail_of(path) for path in table["path"]]), len(table)
        alone = match_thumbnails(originals)
        verified, joined = (table["patient"].groupby(keys).transform("nunique").gt(1).mean() for keys in alone)
        yield {"set": name, "measure": "strangers", "images": count, "joined": joined, "verified": verified}

        edits = EDITS | REFRAMINGS
        rows = np.random.default_rng(0).permutation(count)[: 200 * len(edits)]
        kinds = np.resize(list(edits), len(rows))
        copies = [thumbnail_of(table["path"][row], edits[kind]) for row, kind in zip(rows, kinds, strict=True)]
        is_verified, is_joined = (keys[count:] == keys[rows] for keys in match_thumbnails(np.r_[originals, copies]))
        parts = {"copies": np.isin(kinds, list(EDITS))} | {kind: kinds == kind for kind in edits}
        for measure, part in parts.items():
            found = {"joined": is_joined[part].mean(), "verified": is_verified[part].mean()}
            yield {"set": name, "measure": measure, "images": part.sum(), **found}


def load_cost(data: Path, **options: Any) -> Row:
    """A first load at 224 px. `ratio` is its time over the part not spent on thumbnails and the search."""
    spent = []

    def timed(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
        def wrapper(pixels: np.ndarray) -> Any:
            started = time.thread_time()
            result = function(pixels)
            spent.append(time.thread_time() - started)
            return result

        return wrapper

    with (
        TemporaryDirectory() as cache,
        patch.dict(os.environ, LTMED_CACHE=cache),
        patch("ltmed.data.cache.thumbnail", timed(thumbnail)),
        patch("ltmed.data.copies.match_thumbnails", timed(match_thumbnails)),
    ):
        started = time.process_time()
        decode(load_data(data, size=224, **options), 224)
        seconds = time.process_time() - started
    return {"measure": "first load", "seconds": seconds, "ratio": seconds / (seconds - sum(spent))}


def cost_rows(root: Path) -> Iterator[Row]:
    """The three sets as they are, and a part of ham10000 enlarged to the size at which it was published."""
    for name, (file, *_) in SETS.items():
        cost = load_cost(root / name / "images", labels=root / name / file, label_column=LABELS[name])
        yield {"set": name, "images": len(listing(root, name)), **cost}
    with TemporaryDirectory() as folder:
        for number, path in enumerate(listing(root, "ham10000")["path"][:1000]):
            (place := Path(folder, "ab"[number % 2])).mkdir(exist_ok=True)
            with Image.open(path) as picture:
                picture.resize((600, 450)).save(place / path.name, quality=90)
        yield {"set": "ham10000 at 600x450", "images": 1000, **load_cost(Path(folder))}


def scale_rows(root: Path) -> Iterator[Row]:
    """The search alone, on blends of two photographs each. One image in twenty is a turned copy of another."""
    photographs = np.stack([thumbnail_of(path)[0] for path in listing(root, "ham10000")["path"]]) // 2
    generator, seconds = np.random.default_rng(0), []
    for count in (10_000, 100_000):
        first, second = generator.integers(len(photographs), size=(2, count))
        blends, copied = photographs[first] + photographs[second].transpose(0, 2, 1), count // 20
        blends[-copied:] = [Image.fromarray(blend).rotate(8, Image.Resampling.BILINEAR) for blend in blends[:copied]]
        thumbnails = np.stack([blends, np.zeros_like(blends)], 1)
        started = time.process_time()
        matches = match_thumbnails(thumbnails)
        seconds.append(time.process_time() - started)
        verified, joined = ((keys[:copied] == keys[-copied:]).mean() for keys in matches)
        found = {"joined": joined, "verified": verified, "seconds": seconds[-1], "ratio": seconds[-1] / seconds[0]}
        yield {"set": "blends", "measure": "search", "images": count, **found}


def main() -> None:
    """Print the measurements that the command line asks for."""
    works = {"accuracy": accuracy_rows, "cost": cost_rows, "scale": scale_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=list(works))
    arguments = parser.parse_args()
    rows = [row for name, work in works.items() if arguments.only in (None, name) for row in work(arguments.data)]
    print(pd.DataFrame(rows).round(4).to_csv(index=False), end="")


if __name__ == "__main__":
    main()
