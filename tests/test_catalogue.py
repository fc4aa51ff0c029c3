"""Downloads, against a server of our own on the loopback interface."""

import hashlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import medmnist
import numpy as np
import pytest
from conftest import blobs

import ltmed
from ltmed import LtmedError


def write_set(path, side):
    images, labels = blobs([20, 30], (side, side))
    parts = {"train": slice(0, None, 2), "val": slice(1, None, 4), "test": slice(3, None, 4)}
    arrays = {
        f"{split}_{kind}": array[rows]
        for split, rows in parts.items()
        for kind, array in [("images", images), ("labels", labels)]
    }
    np.savez(path, **arrays)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves stand-ins for BreastMNIST at 28 and 64 px. The other sizes are not found."""
    (tmp_path / "served").mkdir()
    running = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
    published = medmnist.INFO["breastmnist"]
    for side, suffix in [(28, ""), (64, "_64"), (128, "_128"), (224, "_224")]:
        file = tmp_path / "served" / f"breastmnist{suffix}.npz"
        monkeypatch.setitem(published, f"url{suffix}", f"http://127.0.0.1:{running.server_port}/{file.name}")
        if side <= 64:
            write_set(file, side)
            monkeypatch.setitem(published, f"MD5{suffix}", hashlib.md5(file.read_bytes()).hexdigest())
    monkeypatch.setenv("LTMED_DATA", str(tmp_path / "mine"))
    yield running
    running.shutdown()
    running.server_close()


@pytest.mark.parametrize(
    ("name", "size", "side"), [("breast", None, 28), ("BreastMNIST", 100, 64), ("breast_64", None, 64)]
)
def test_a_download_is_kept_under_its_published_name(server, tmp_path, name, size, side):
    data = ltmed.load_data(name, size=size)
    assert data.source.side == side and data.classes == ["malignant", "normal, benign"]
    assert [path.name for path in (tmp_path / "mine").iterdir()] == [
        "breastmnist.npz" if side == 28 else "breastmnist_64.npz"
    ]
    assert "not the published file" not in data.notes[0]


def test_a_wrong_checksum_leaves_nothing(server, tmp_path):
    (tmp_path / "served/breastmnist.npz").write_text("an error page")
    with pytest.raises(LtmedError, match="checksum"):
        ltmed.load_data("breast")
    assert not list((tmp_path / "mine").iterdir())


def test_offline_the_message_says_which_file_goes_where(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(LtmedError) as caught:
        ltmed.load_data("breast", size=224)
    assert f"save it as {tmp_path / 'mine' / 'breastmnist_224.npz'}" in str(caught.value)


def test_a_users_file_is_read_as_it_is(server, tmp_path):
    (tmp_path / "mine").mkdir()
    write_set(mine := tmp_path / "mine/breastmnist.npz", 20)
    before = mine.read_bytes()
    assert ltmed.load_data("breast", size=128).source.side == 20  # That size cannot be had.
    assert ltmed.load_data("breast", size=64).source.side == 64
    data = ltmed.load_data("breast")
    assert data.source.side == 20 and "not the published file" in data.notes[0] and mine.read_bytes() == before
