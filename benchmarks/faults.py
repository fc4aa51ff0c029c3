"""Kill `ltmed compare` at random moments, and check that it resumes to the results of an undisturbed run."""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from safetensors import safe_open

from benchmarks.commands import LTMED
from ltmed.study.record import load_study


def stored_epochs(study: Path) -> int:
    """The epochs in finished stages and in snapshots."""
    epochs = {
        file.parent.name: len(json.loads(file.read_text())["history"]) for file in study.glob("stages/[!.]*/stage.json")
    }
    for file in study.glob("stages/*.epoch"):
        with safe_open(file, "np") as snapshot:
            epochs.setdefault(file.stem, json.loads(snapshot.metadata()["state"])[0])
    return sum(epochs.values())


def main() -> None:
    """Print what was kept at each kill, and fail if a result differs or a worker survives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", default="1")
    given, generator, kept = parser.parse_args(), random.Random(0), [0]
    with TemporaryDirectory() as name:
        command = [*LTMED, "compare", "phantom", "--seeds=1", "--epochs=25", f"--workers={given.workers}", "--out"]
        killed, whole = Path(name, "killed"), Path(name, "whole")
        subprocess.run([*command, whole], check=True, capture_output=True)
        for _ in range(given.kills):
            with psutil.Popen([*command, killed], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                started = time.time()
                # Start-up takes seconds, so the moment is drawn from the first write on.
                while process.poll() is None and all(path.stat().st_mtime < started for path in killed.glob("stages")):
                    time.sleep(0.05)
                time.sleep(generator.uniform(0, 1.5))
                assert process.poll() is None, "The study ended before it was killed."
                children = process.children(recursive=True)
                process.kill()
            alive = psutil.wait_procs(children, timeout=5)[1]
            assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive), "A worker outlived its study."
            kept.append(stored_epochs(killed))
        subprocess.run([*command, killed], check=True, capture_output=True)
        first, second = load_study(killed), load_study(whole)
        for run in second.runs:
            np.testing.assert_array_equal(
                first.predictions(*run)["test_logits"], second.predictions(*run)["test_logits"]
            )
        assert kept == sorted(kept), "A kill lost stored epochs."
        print(f"Epochs stored after each kill, of {stored_epochs(whole)}: {kept[1:]}. All runs are equal.")


if __name__ == "__main__":
    main()
