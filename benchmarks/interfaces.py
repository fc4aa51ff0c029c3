"""Time each feature from a script, in a notebook and as a command, on a finished study and its data set.

A script and a command pay for their start-up. The notebook has run a first cell already, and draws each result.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from execnb.shell import CaptureShell

from benchmarks.commands import LTMED

# Python, and the command that does the same.
FEATURES = {
    "compare three methods": (
        "ltmed.compare({data!r}, 'erm,crt,ride', 1, preset='quick', epochs=1, out={out!r})",
        "compare {data} --methods erm,crt,ride --seeds 1 --preset quick --epochs 1 --out {out}",
    ),
    "inspect": ("ltmed.inspect({data!r})", "inspect {data}"),
    "verdict": ("ltmed.load_study({study!r}).verdict", "report {study}"),
    "export the report": ("ltmed.load_study({study!r}).export({out!r})", "report {study} --out {out}"),
    "evaluate": ("ltmed.load_model({study!r}).evaluate({data!r})", "evaluate {study} {data}"),
    "unknown images": ("ltmed.load_study({study!r}).ood(ltmed.load_data('phantom'))", ""),
} | {
    name.replace("_", " "): (f"ltmed.load_study({{study!r}}).{name}()", "")
    for name in ("evaluation", "calibration", "shift", "prediction_sets", "where_to_collect", "checkpoints")
}


def seconds(action: Callable[[], object]) -> float:
    """The time of one call, in an empty folder."""
    with TemporaryDirectory() as folder, chdir(folder):
        started = time.perf_counter()
        action()
        return time.perf_counter() - started


def main() -> None:
    """Print a row of seconds for each feature."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("data")
    parser.add_argument("features", nargs="*", help="those to time, if not all")
    given, shell, rows = parser.parse_args(), CaptureShell(), {}
    names = {"study": str(given.study.resolve()), "data": given.data, "out": "out"}
    run = partial(subprocess.run, check=True, capture_output=True)

    def cell(code: str) -> None:
        shell.run(code)
        if shell.exc:
            raise RuntimeError(code) from shell.exc

    cell("import ltmed; ltmed.compare")
    for feature in given.features or FEATURES:
        python, command = FEATURES[feature]
        code = python.format(**names)
        rows[feature] = {"notebook": seconds(partial(cell, code))}
        rows[feature]["script"] = seconds(partial(run, [sys.executable, "-c", f"import ltmed; {code}"]))
        if command:
            rows[feature]["command"] = seconds(
                partial(run, [*LTMED, *(word.format(**names) for word in command.split())])
            )
    print(pd.DataFrame(rows).T.rename_axis("feature").round(2).to_csv(), end="")


if __name__ == "__main__":
    main()
