"""Run each section of a settings file with `ltmed compare`, and gather the studies' results in a few CSV tables.

The same command resumes. Rows of other studies that are already in the tables stay.
"""

import argparse
import configparser
import subprocess
import sys
from pathlib import Path

import pandas as pd

from benchmarks.commands import LTMED
from ltmed.study.record import Study, load_study
from ltmed.targets import SINGLE_LABEL

_INTERVALS = ["seeds", "low", "high", "tied_with_best", "over_erm", "over_erm_low", "over_erm_high", "p_erm"]


def section_names(config: Path) -> list[str]:
    """The studies in a settings file. `[ltmed]` holds what they share."""
    file = configparser.ConfigParser()
    file.read_string(config.read_text())
    return [name for name in file.sections() if name != "ltmed"]


def study_tables(study: Study) -> dict[str, pd.DataFrame]:
    """A row for each run, for each method, and for the study. Calibration and shift use a method's best seed."""
    names = study.finished_methods
    errors = pd.DataFrame({name: study.calibration(name)["ece"] for name in names}).T.add_prefix("ece_")
    norms, epochs = study.weight_norms().filter(like="_norm"), study.checkpoints()[["chosen", "last", "oracle"]]
    methods = study.comparison.reindex(columns=_INTERVALS).join([errors, norms, epochs]).rename_axis("method")
    about = study.about["data"]
    facts = {"data": about["name"], "flips": about["flips"], "counts": " ".join(map(str, about["counts"]["train"]))}
    tables = {
        "runs": study.results[["method", "seed", "head", "medium", "tail", "avg", "val_avg", "seconds"]],
        "methods": methods.reset_index(),
        "settings": pd.DataFrame([facts | study.about["settings"] | {"torch": study.about["torch_version"]}]),
    }
    if study.task == SINGLE_LABEL and "erm" in names:
        shifts = {name: study.shift(name) for name in study.leading}
        tables["shift"] = pd.concat(shifts, names=["method"]).reset_index()
    return tables


def store(name: str, study: Study, folder: Path, hardware: str) -> None:
    """Put a study's rows into the tables in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, table in study_tables(study).items():
        table = table.assign(hardware=hardware) if kind == "settings" else table.copy()
        table.insert(0, "study", name)
        if (file := folder / f"{kind}.csv").exists():
            table = pd.concat([pd.read_csv(file).query("study != @name"), table])
        digits = {} if kind == "settings" else dict.fromkeys(table, 2) | {"p_erm": 4}
        table.sort_values("study", kind="stable").round(digits).to_csv(file, index=False)


def main() -> None:
    """Run the named sections, or all. One that fails does not stop the others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the studies")
    parser.add_argument("--tables", type=Path, help="the folder for the tables (default: --out)")
    parser.add_argument("--hardware", default="", help="a description, for the table of settings")
    given, failed = parser.parse_args(), []
    for name in given.sections or section_names(Path(given.config)):
        command = ["compare", "--config", given.config, "--section", name, "--out", str(given.out / name)]
        if subprocess.run([*LTMED, *command]).returncode:
            failed.append(name)
        else:
            store(name, load_study(given.out / name), given.tables or given.out, given.hardware)
    sys.exit(f"These did not finish: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
