"""Print, for each finished method of a study, what calibration and prevalence correction do on its test images."""

import argparse

import pandas as pd

from ltmed.study.record import load_study


def main() -> None:
    """`recovered` is the share of the gap from `as_trained` to `known` that estimation closes, in percent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    study, rows = load_study(parser.parse_args().study), {}
    for method in study.finished_methods:
        row, errors = study.shift(method).mean(), study.calibration(method)["ece"]
        row["recovered"] = 100 * (row["estimated"] - row["as_trained"]) / (row["known"] - row["as_trained"])
        rows[method] = pd.concat([row, errors.add_prefix("ece_")])
    print(pd.DataFrame(rows).T.rename_axis("method").round(2).to_csv(), end="")


if __name__ == "__main__":
    main()
