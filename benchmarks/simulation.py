"""Check the statistics against known truth, and print a CSV table. The tests run the same on fewer studies.

An image is right when a sum of normal terms is above 0, so each class's true recall is known exactly.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from ltmed.data.longtail import frequency_groups
from ltmed.evaluate.comparison import comparison_table
from ltmed.evaluate.conformal import set_thresholds
from ltmed.evaluate.intervals import Sample, proportion
from ltmed.evaluate.metrics import class_scores, group_scores
from ltmed.evaluate.probabilities import chances


@dataclass(frozen=True)
class World:
    """The test set, and each term's share of the variance. What is left is a run's own noise on each image."""

    counts: tuple[int, ...] = (300, 150, 80, 50, 30, 20, 15, 10)
    recalls: tuple[float, ...] = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)
    seeds: int = 3
    images_each: int = 1  # Of a patient.
    patient: float = 0.5  # Hard for every method.
    method: float = 0.2  # Hard for one method, with any seed.
    run: float = 0.01  # A seed's luck on all classes.
    unevenness: float = 0.0  # How far that luck differs between methods, as the deviation of its logarithm.

    def labels(self) -> np.ndarray:
        """Each test image's class."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def truth(self, lift: float = 0.0) -> dict[str, float]:
        """The true scores of a method that is better than the rest by `lift` deviations."""
        return group_scores(100 * ndtr(ndtri(self.recalls) + lift), frequency_groups(np.array(self.counts)))

    def study(self, lifts: np.ndarray, generator: np.random.Generator) -> tuple[pd.DataFrame, str]:
        """The comparison table, and the winner on a validation set that shares each seed's luck."""
        labels, groups, normal = self.labels(), frequency_groups(np.array(self.counts)), generator.standard_normal
        patients = np.arange(len(labels)) // self.images_each
        shares = (self.run * np.exp(self.unevenness * normal((len(lifts), 1, 1)))).clip(max=0.25)
        skill = ndtri(self.recalls)[labels] + lifts[:, None, None] + shares**0.5 * normal((len(lifts), self.seeds, 1))

        def is_right() -> np.ndarray:
            hard = self.patient**0.5 * normal(len(labels)) + self.method**0.5 * normal((len(lifts), 1, len(labels)))
            return (
                skill + hard[..., patients] + (1 - self.patient - self.method - shares) ** 0.5 * normal(skill.shape) > 0
            )

        sample, names = Sample(labels, patients, groups), ["erm", *map(str, range(1, len(lifts)))]
        winner = names[np.argmax(is_right().mean(1) @ (sample.weights[-1] / self.counts)[labels])]
        logits = np.eye(len(groups), dtype=np.float32)[np.where(is_right(), labels, labels - 1)]
        return comparison_table(sample, dict(zip(names, logits, strict=True)), winner), winner


WORLDS = {
    "usual": World(),
    "5 seeds": World(seeds=5),
    "seeds add no luck": World(run=0.0),
    "seeds dominate": World(run=0.08),
    "methods differ in luck": World(run=0.02, unevenness=1.0),
    "runs are independent": World(patient=0.0, method=0.0, run=0.0),
    "2 images a patient": World(counts=(300, 150, 80, 50, 30, 20, 16, 10), images_each=2),
    "recall near 100": World(recalls=(0.99, 0.98, 0.97, 0.95, 0.95, 0.93, 0.9, 0.9)),
}


def coverage(world: World, studies: int, methods: int = 4) -> dict[str, float]:
    """How often 95% intervals hold the truth, in percent."""
    generator, lifts, hits = np.random.default_rng(0), np.linspace(0, 0.3, methods), []
    truth = pd.DataFrame([world.truth(lift) for lift in lifts])
    truth["over_erm"] = truth["avg"] - truth["avg"][0]
    for _ in range(studies):
        table = world.study(lifts, generator)[0].rename(columns={"low": "avg_low", "high": "avg_high"})
        names = ["avg", "tail", "over_erm"]
        lows, highs = (table[[f"{name}_{end}" for name in names]].to_numpy()[1:] for end in ("low", "high"))
        hits.append((lows <= truth[names].to_numpy()[1:]) & (truth[names].to_numpy()[1:] <= highs))
    return {f"covers_{name}": 100 * share for name, share in zip(names, np.mean(hits, axis=(0, 1)), strict=True)}


def false_winners(world: World, studies: int) -> dict[str, float]:
    """Among 20 identical methods, how often the winner is said to beat any other, and any to differ from erm."""
    generator = np.random.default_rng(1)
    tables = [world.study(np.zeros(20), generator)[0] for _ in range(studies)]
    return {
        "false_winner": 100 * np.mean([not table["tied_with_best"].all() for table in tables]),
        "false_gap_to_erm": 100 * np.mean([(table["p_erm"] < 0.05).any() for table in tables]),
    }


def power(world: World, studies: int) -> dict[str, float]:
    """Among 60 methods of which one leads by five standard errors, how often it wins and a rival is found worse."""
    generator, lifts = np.random.default_rng(2), np.zeros(60)
    error = np.sqrt(2 * np.mean([world.study(lifts, generator)[0]["avg"].var() for _ in range(10)]))
    grid = np.linspace(0, 3, 600)
    gaps = np.array([world.truth(lift)["avg"] for lift in -grid])
    # The 59 others are made worse, which changes their error, so it is measured again there.
    for _ in range(2):
        lifts[:-1] = -np.interp(5 * error, gaps[0] - gaps, grid)
        leads = [world.study(np.append(lifts[:3], [0] * 3), generator)[0]["avg"].to_numpy() for _ in range(100)]
        error = np.std([lead[3:] - lead[:3] for lead in leads])
    lifts[:-1] = -np.interp(5 * error, gaps[0] - gaps, grid)
    found = [world.study(lifts, generator) for _ in range(studies)]
    return {
        "gap_found": 100 * np.mean([(best == "59") * np.mean(~table["tied_with_best"][:-1]) for table, best in found])
    }


def rate_coverage(trials: int, images_each: int = 1) -> float:
    """How often the interval of one sensitivity holds it, with 10 to 30 images and a truth from 30% to 97%."""
    generator, hits = np.random.default_rng(3), []
    for _ in range(trials):
        truth, patients = generator.uniform(0.3, 0.97), np.arange(generator.integers(10, 31)) // images_each
        terms = generator.standard_normal((2, len(patients)))
        _, low, high = proportion(0.8 * terms[0, patients] + 0.6 * terms[1] < ndtri(truth), patients)
        hits.append(low <= 100 * truth <= high)
    return 100 * float(np.mean(hits))


def precision_coverage(studies: int) -> float:
    """How often the interval of avg AP holds it, for six findings of which the rarest have 10 to 30 positives."""
    generator, prevalence = np.random.default_rng(4), np.array([200, 100, 60, 30, 20, 12]) / 600
    groups = frequency_groups(prevalence)

    def draw(images: int) -> tuple[np.ndarray, np.ndarray]:
        labels = (generator.random((images, 6)) < prevalence).astype(np.int8)
        return labels, 1.8 * labels + 0.8 * generator.normal(size=labels.shape) + 0.6 * generator.normal(
            size=(3, images, 6)
        )

    labels, logits = draw(400_000)
    truth, hits = group_scores(class_scores(labels, logits[0]), groups)["avg"], []
    for _ in range(studies):
        labels, logits = draw(600)
        row = comparison_table(Sample(labels, np.arange(600), groups), {"one": logits}, "one").iloc[0]
        hits.append(row["low"] <= truth <= row["high"])
    return 100 * float(np.mean(hits))


def set_coverage(trials: int, counts: tuple[int, ...] = (300, 60, 30, 18, 10, 6)) -> np.ndarray:
    """Each class's coverage by 90% sets, on fresh patients, for a model that favours the common classes."""
    generator, classes, shares = np.random.default_rng(5), len(counts), []

    def draw(labels: np.ndarray) -> np.ndarray:
        return chances(
            2 * np.eye(classes)[labels] + np.log(counts) + generator.normal(size=(len(labels), classes)), False
        )

    labels, fresh = np.repeat(np.arange(classes), counts), np.repeat(np.arange(classes), 100)
    for _ in range(trials):
        thresholds, _ = set_thresholds(labels, draw(labels), 0.9, np.arange(len(labels)))
        shares.append((draw(fresh) >= thresholds)[np.arange(len(fresh)), fresh].reshape(classes, -1).mean(1))
    return 100 * np.mean(shares, axis=0)


def rows(studies: int) -> Iterator[dict[str, object]]:
    """A row for each world, and for each further check."""
    for name, world in WORLDS.items():
        yield {
            "world": name,
            **coverage(world, studies),
            **false_winners(world, studies),
            **power(world, studies // 10),
        }
    yield {"world": "several labels (AP)", "covers_avg": precision_coverage(studies)}
    for images in (1, 2):
        yield {"world": f"one sensitivity, {images} per patient", "covers_tail": rate_coverage(10 * studies, images)}
    yield {"world": "90% sets, worst class", "covers_tail": set_coverage(10 * studies).min()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    print(pd.DataFrame(rows(parser.parse_args().studies)).round(1).to_csv(index=False), end="")
