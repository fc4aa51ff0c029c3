"""Print, for each finished method of a study, what prevalence correction does on its test images."""

import argparse

import pandas as pd

from ltmed.study.record import load_study


def main() -> None:
    """`recovered` is the share of the gap from `as_trained` to `known` that estimation closes, in percent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    study, rows = load_study(parser.parse_args().study), {}
    for method in study.finished_methods:
        rows[method] = row = study.shift(method).mean()
        row["recovered"] = 100 * (row["estimated"] - row["as_trained"]) / (row["known"] - row["as_trained"])
    print(pd.DataFrame(rows).T.rename_axis("method").round(2).to_csv(), end="")


if __name__ == "__main__":
    main()
