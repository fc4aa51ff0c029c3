"""Fail unless `ltmed/` is exactly what the notebooks export into an empty folder."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def modules(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("ltmed/**/*.py")}


repository = Path(__file__).resolve().parent.parent
with TemporaryDirectory() as scratch:
    shutil.copytree(repository / "nbs", Path(scratch, "nbs"))
    shutil.copy(repository / "pyproject.toml", scratch)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
    fresh, committed = modules(Path(scratch)), modules(repository)

if stale := sorted(str(path) for path in fresh.keys() | committed.keys() if fresh.get(path) != committed.get(path)):
    sys.exit(f"These differ from the notebooks. Run `make export`: {', '.join(stale)}")
print(f"{len(fresh)} exported modules match the notebooks.")
