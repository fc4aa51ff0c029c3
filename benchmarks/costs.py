"""Run methods with one seed, and give their scores, their cost against erm, and their cost over the bare passes.

Times are the processor time of the main thread, which other work on the machine disturbs less than the clock.
The bare passes are the forward and backward passes of layers with weights, and the optimisers' steps.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import nn

from ltmed.data.load import load_data
from ltmed.schemes.base import Scheme
from ltmed.train.engine import Engine
from ltmed.workflow import compare

COSTS = "costs.json"  # Beside a stage, so that a resumed study keeps it.


def is_network(module: nn.Module) -> bool:
    """A scheme holds networks, but what it does around them is overhead."""
    return not isinstance(module, Scheme) and next(module.parameters(), None) is not None


class Stopwatch:
    """Adds up the time of passes, and counts nested ones once."""

    def __init__(self) -> None:
        self.passes, self.is_running = 0.0, False

    def timed(self, function: Callable[..., Any], counts: Callable[[Any], bool] = lambda _: True) -> Any:
        """`function`, timed whenever its first argument `counts`."""

        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self.is_running or (arguments and not counts(arguments[0])):
                return function(*arguments, **options)
            self.is_running, started = True, time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                self.is_running, self.passes = False, self.passes + time.thread_time() - started

        return wrapper

    def installed(self) -> ExitStack:
        """Time every pass and every stage until the context ends."""
        stack, run = ExitStack(), Engine.run

        def timed_run(*arguments: Any, **options: Any) -> Any:
            self.passes, started = 0.0, time.thread_time()
            result = run(*arguments, **options)
            (result.folder / COSTS).write_text(json.dumps([time.thread_time() - started, self.passes]))
            return result

        stack.enter_context(patch.object(Engine, "run", timed_run))
        stack.enter_context(patch.object(nn.Module, "_call_impl", self.timed(nn.Module._call_impl, is_network)))
        steps = [(optimizer, "step") for optimizer in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)]
        for owner, name in [(torch.autograd, "backward"), (torch.autograd, "grad"), *steps]:
            stack.enter_context(patch.object(owner, name, self.timed(getattr(owner, name))))
        return stack


def main() -> None:
    """Print a row for each method. `last_stage` is its last stage's time over erm's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--methods", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--unlabelled")
    parser.add_argument("--labels")
    parser.add_argument("--label-column")
    parser.add_argument("--epochs", type=int, default=10)
    given = parser.parse_args()
    data = load_data(given.data, labels=given.labels, label_column=given.label_column, unlabelled=given.unlabelled)
    with Stopwatch().installed(), redirect_stdout(sys.stderr):
        study = compare(data, f"erm,{given.methods}", 1, preset="quick", epochs=given.epochs, out=given.out, workers=1)

    rows = {}
    for method in study.results["method"]:
        keys = study.runs[method, 0]["stage_keys"]
        totals, passes = zip(
            *(json.loads((given.out / "stages" / key / COSTS).read_text()) for key in keys), strict=True
        )
        rows[method] = {"cost": sum(totals), "last_stage": totals[-1], "over_passes": sum(totals) / sum(passes)}
    costs = pd.DataFrame(rows).T
    costs[["cost", "last_stage"]] /= rows["erm"]["cost"]
    scores = study.results.set_index("method")[["head", "medium", "tail", "avg", "val_avg"]]
    print(scores.round(2).join(costs.round(3)).to_csv(), end="")


if __name__ == "__main__":
    main()
