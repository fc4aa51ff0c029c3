"""The cache keeps no image whose file is gone, and shows none to other accounts."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from conftest import write_folder

import ltmed
from ltmed import LtmedError
from ltmed.cli import main
from ltmed.data import cache


@pytest.fixture(autouse=True)
def scans(tmp_path, monkeypatch):
    monkeypatch.setenv("LTMED_CACHE", "cache")
    write_folder(tmp_path / "other", {"a": 10, "b": 10}, (12, 12, 3))
    return write_folder(tmp_path / "scans", {"a": 10, "b": 10})


def is_cached(pixels):
    return any(pixels.tobytes()[:200] in file.read_bytes() for file in Path("cache").iterdir())


@pytest.mark.parametrize("action", ["scans", "other", None])
def test_the_pixels_of_a_deleted_file_are_erased(action, scans):
    deleted, kept = (ltmed.read_image(scans / name) for name in ("a/0.png", "a/1.png"))
    ltmed.load_data(scans)
    assert is_cached(deleted)
    (scans / "a/0.png").unlink()
    ltmed.load_data(action) if action else cache.describe_cache()
    assert is_cached(kept) and not is_cached(deleted)


def test_a_deleted_folder_takes_its_databases_with_it(scans):
    for size in (8, 16):
        ltmed.load_data(scans, size=size)
    shutil.rmtree(scans)
    assert "holds 0.0 MiB" in cache.describe_cache() and not list(Path("cache").iterdir())


def test_a_link_does_not_keep_a_deleted_image(scans):
    pixels = ltmed.read_image(target := Path("other/a/0.png").absolute())
    (scans / "a/link.png").symlink_to(target)
    ltmed.load_data(scans)
    assert is_cached(pixels)
    target.unlink()
    cache.tidy_cache()
    assert not is_cached(pixels)


def test_a_database_that_names_no_sources_is_deleted():
    Path("cache").mkdir()
    with closing(sqlite3.connect("cache/ltmed-images-0-64.sqlite")) as database:
        database.executescript("CREATE TABLE images (name, pixels); CREATE INDEX without_pixels ON images (name)")
    cache.tidy_cache()
    assert not list(Path("cache").iterdir())


def test_databases_and_journals_are_private_in_an_open_folder(scans, monkeypatch):
    modes, store, mask = {}, cache._store, os.umask(0)

    def watching(*arguments):
        store(*arguments)
        modes.update({file.suffix: file.stat().st_mode & 0o777 for file in Path("cache").iterdir()})

    monkeypatch.setattr(cache, "_store", watching)
    try:
        Path("cache").mkdir()
        ltmed.load_data(scans)
        next(Path("cache").iterdir()).chmod(0o666)
        shutil.copy("other/a/0.png", scans / "a/new.png")
        ltmed.load_data(scans)
    finally:
        os.umask(mask)
    assert modes == {".sqlite": 0o600, ".sqlite-journal": 0o600}


def test_the_cache_command(scans, capsys):
    ltmed.load_data(scans)
    assert main(["cache"]) == 0 and "cache holds" in capsys.readouterr().out and list(Path("cache").iterdir())
    assert main(["cache", "--clear"]) == 0 and not list(Path("cache").iterdir())


def test_the_cache_is_described_and_cleared(scans, monkeypatch):
    ltmed.load_data(scans)
    size = f"{next(Path('cache').iterdir()).stat().st_size / 2**20:.1f} MiB"
    Path("cache/notes.txt").write_text("mine")
    assert f"{Path('cache').absolute()} holds {size}" in cache.describe_cache()
    assert f"Deleted {size}" in cache.clear_cache() and list(Path("cache").iterdir()) == [Path("cache/notes.txt")]
    monkeypatch.setenv("LTMED_CACHE", "off")
    assert "no decoded images are kept" in cache.describe_cache()
    with pytest.raises(LtmedError, match="Unset it"):
        cache.clear_cache()
