"""What `predict` says by default on real test images: its probabilities, and what it flags as unfamiliar."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ltmed.data.dataset import ImageData
from ltmed.data.load import load_data
from ltmed.deploy.model import Model
from ltmed.evaluate.probabilities import expected_calibration_error
from ltmed.workflow import fit

RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "skin": ("skin", "balanced_softmax", {"preset": "quick", "epochs": 5}),
    "fundus": ("fundus", "erm", {"preset": "quick", "epochs": 4}),
    "chest": ("chest", "erm", {"preset": "quick", "epochs": 8}),
    "blood": ("blood", "balanced_softmax", {"preset": "quick", "epochs": 3}),
    "skin, auto": ("skin", "auto", {"size": 48, "epochs": 2}),
}
FOREIGN_IMAGES = 300


def load_sets(root: Path) -> dict[str, ImageData]:
    """The four modalities."""
    return {
        "skin": load_data(root / "ham10000/images", labels=root / "ham10000/metadata.csv", label_column="dx"),
        "fundus": load_data(root / "odir5k/images", labels=root / "odir5k/labels.csv", label_column="eye_label"),
        "chest": load_data(root / "nih_cxr_1000/images", labels=root / "nih_cxr_1000/labels.csv"),
        "blood": load_data(root / "medmnist/bloodmnist.npz", ratio=50),
    }


def held_out_images(data: ImageData) -> list[np.ndarray]:
    """The test images, at their own size."""
    return [data.source.pixels(row) for row in data.table.index[data.positions("test")]]


def cropped_like(pixels: np.ndarray, example: np.ndarray) -> np.ndarray:
    """The middle of `pixels` with the aspect ratio of `example`, so that black bars cannot give it away."""
    scale = min(np.divide(pixels.shape[:2], example.shape[:2]))
    height, width = (round(scale * length) for length in example.shape[:2])
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


def flagged(model: Model, own: str, images: dict[str, list[np.ndarray]]) -> dict[str, float]:
    """The percentage that is unfamiliar: of the model's own test images, of blank ones, and of each other modality."""
    generator = np.random.default_rng(0)
    colours = [0, 255, *generator.integers(0, 256, (100, 3))]
    sets = {"own": images[own], "blank": [np.full_like(images["skin"][0], colour) for colour in colours]}
    for name in (name for name in images if name != own):
        drawn = generator.permutation(len(images[name]))[:FOREIGN_IMAGES]
        sets[name] = [cropped_like(images[name][row], images[own][0]) for row in drawn]
    return {name: 100 * model.predict(pictures)["unfamiliar"].mean() for name, pictures in sets.items()}


def claims(model: Model, data: ImageData, images: list[np.ndarray]) -> dict[str, float]:
    """The calibration error, and for skin what a claim of melanoma above 50% is worth."""
    row, labels = {}, data.labels("test")
    for kind in ("raw", "calibrated"):
        table = model.predict(images, raw=kind == "raw", flag_unfamiliar=False)
        row[f"{kind}_ece"] = expected_calibration_error(labels, table[data.classes].to_numpy())
        if "mel" in data.classes:
            is_claimed = (table["mel"] > 0.5).to_numpy()
            row[f"{kind}_images"] = is_claimed.sum()
            row[f"{kind}_claimed"] = 100 * table["mel"][is_claimed].mean()
            row[f"{kind}_melanomas"] = 100 * (labels[is_claimed] == data.classes.index("mel")).mean()
    return row


def main() -> None:
    """Write data/results/predictions.csv."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder of ham10000, odir5k, nih_cxr_1000 and medmnist")
    parser.add_argument("--studies", type=Path, default=Path("ltmed-studies/predictions"), help="where to train")
    arguments, rows = parser.parse_args(), {}
    sets = load_sets(arguments.root)
    images = {name: held_out_images(data) for name, data in sets.items()}
    for run, (name, method, options) in RUNS.items():
        model = fit(sets[name], method, out=arguments.studies / run, progress=False, **options)
        rows[run] = flagged(model, name, images) | claims(model, sets[name], images[name])
        print(run, rows[run], flush=True)
    pd.DataFrame(rows).T.rename_axis("model").round(2).to_csv("data/results/predictions.csv")


if __name__ == "__main__":
    main()
