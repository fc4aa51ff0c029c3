"""Time each explorer in JupyterLab under Chromium, from a click until the new picture is shown.

It needs `pip install ".[browser]"`, and serves a temporary folder on the loopback address alone.
"""

import argparse
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import pandas as pd
from playwright.sync_api import sync_playwright

EXPLORERS = {"samplers": "data", "adjustment": "study", "costs": "study", "mistakes": "study, data"}
_WATCH = """picture => {
    window.shown = [];
    document.addEventListener("mousedown", () => { window.asked = performance.now(); window.shown = []; }, true);
    picture.addEventListener("load", () => window.shown.push(performance.now() - window.asked));
}"""


@contextmanager
def jupyter_lab(folder: Path) -> Iterator[str]:
    """The address of `explorers.ipynb` in a server of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--LabApp.expose_app_in_browser=True"]
    flags += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {name: str(folder / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    environment = os.environ | private | {"JUPYTER_TOKEN": token}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=environment) as server:
        try:
            while not list(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")) and server.poll() is None:
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/lab/tree/explorers.ipynb?token={token}"
        finally:
            server.terminate()


def delays(page: Any, widget: Any, is_matrix: bool) -> list[list[float]]:
    """Milliseconds until each picture that answers an input."""
    widget.locator("img").evaluate(_WATCH)
    cells, found = widget.locator("button:enabled"), []
    for step in range(10):
        if is_matrix:
            cells.nth(step % cells.count()).click()
        else:
            widget.locator(".noUi-base").last.click(position={"x": 20 + 100 * (step % 2) + 4 * step, "y": 2})
        page.wait_for_function(f"window.shown.length >= {1 + is_matrix}", timeout=10_000)
        found.append(page.evaluate("window.shown"))
        page.wait_for_timeout(300)
    return found


def main() -> None:
    """Print a row for each explorer. `complete_ms` includes the Grad-CAM maps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("data", help="the catalogue name or absolute path that the study was run on")
    parser.add_argument("--unlabelled")
    parser.add_argument("--screenshot", type=Path)
    given, rows = parser.parse_args(), []
    opening = f"import ltmed\nstudy = ltmed.load_study({str(given.study.resolve())!r})\n"
    opening += f"data = ltmed.load_data({given.data!r}, unlabelled={given.unlabelled!r})"
    cells = [opening, *(f"ltmed.explore_{name}({arguments})" for name, arguments in EXPLORERS.items())]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    with TemporaryDirectory() as folder, sync_playwright() as driver:
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
        nbformat.write(notebook, Path(folder, "explorers.ipynb"))
        with jupyter_lab(Path(folder)) as address:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 2500})
            page.set_default_timeout(90_000)
            page.goto(address)
            page.get_by_text("| Idle").wait_for()
            page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
            page.locator(".widget-vbox button").first.wait_for()
            for number, name in enumerate(EXPLORERS):
                times = pd.DataFrame(delays(page, page.locator(".widget-vbox").nth(number), name == "mistakes"))
                row = {
                    "median_ms": times[0].median(),
                    "worst_ms": times[0].max(),
                    "complete_ms": times.max(axis=1).median(),
                }
                rows.append({"explorer": name, **row})
            if given.screenshot:
                page.screenshot(path=given.screenshot)
    print(pd.DataFrame(rows).round().to_csv(index=False), end="")


if __name__ == "__main__":
    main()
