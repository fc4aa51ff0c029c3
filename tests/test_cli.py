"""The commands and settings.ini."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import COUNTS, REPOSITORY, write_folder

import ltmed
from ltmed.cli import main
from ltmed.options import OPTIONS, read_config


def test_help_and_methods_load_nothing_heavy():
    code = """import sys; from ltmed.cli import main
main(["--help"]); main(["methods"]); assert not {"torch", "numpy", "pandas"} & set(sys.modules)"""
    assert "mislas" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_methods_as_json(capsys):
    assert main(["methods", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert rows[0] == {
        "id": "erm",
        "family": "baseline",
        "paper": "Vapnik 1991",
        "tasks": ["single-label", "multi-label"],
    }


def test_inspect_as_json(archive, capsys):
    assert main(["inspect", str(archive), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["classes"], found["problems"]) == (160, COUNTS, [])
    assert [found["splits"][split]["common"] for split in ("train", "val", "test")] == [70, 10, 20]


def test_predict_writes_a_table(study, tmp_path):
    write_folder(tmp_path / "new", {"x": 3})
    assert main(["predict", str(study.folder / "model"), "new", "new/x/0.png", "--out", "out.csv"]) == 0
    table = pd.read_csv("out.csv")
    assert list(table.columns) == [
        "image",
        "prediction",
        "<b>rare</b>",
        "common",
        "'=1+1",
        "$x_$",
        "unfamiliar",
        "error",
    ]
    assert table["image"].tolist() == ["new/x/0.png", "new/x/1.png", "new/x/2.png", "new/x/0.png"]
    assert table.iloc[:, 2:6].sum(axis=1).tolist() == pytest.approx([1] * 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compar", "Did you mean 'compare'"),
        ("compare --methods erm,mislass", "Did you mean 'mislas'"),
        ("compare --backbone resnet-18", "Did you mean 'resnet18'"),
        ("compare --epoch 3", "Did you mean '--epochs'"),
        ("compare --preset quik", "Did you mean 'quick'"),
        ("compare --device gpu", "Unknown device"),
        ("compare blod", "Did you mean 'blood'"),
        ("compare --seeds 0", "seeds must be a whole number from 1"),
        ("compare --epochs 2.5", "epochs must be a whole number"),
        ("compare --ratio nan", "ratio must be a number"),
        ("compare --size 99999", "size must be"),
        ("compare --backbone alexnet --size 8", "cannot take 8 px"),
        ("compare --config absent.ini", "absent.ini"),
        ("predict nowhere a.png", "holds no model"),
        ("predict", "required"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_python_options_are_checked_too(data):
    with pytest.raises(ltmed.LtmedError, match="Did you mean 'batch_size'"):
        ltmed.compare(data, batchsize=8)
    with pytest.raises(ltmed.LtmedError, match="Pass it to load_data"):
        ltmed.fit(data, ratio=10)


def test_flags_win_over_the_settings_file(archive, capsys):
    Path("settings.ini").write_text(
        f"[ltmed]\ndata = {archive}\npreset = demo\nmethods = erm, ncm\nseeds = 1\nepochs = 9\nout = here\n"
    )
    assert main(["compare", "--epochs", "1"]) == 0
    about = ltmed.load_study("here").about
    assert (about["settings"]["epochs"], list(about["methods"]), about["data"]["name"]) == (1, ["erm", "ncm"], "blobs")
    assert "Preset demo" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[ltmed]\r\nbatch_size = 8\r\nout = 100%\r\n",
        "[DEFAULT]\nlib_name = other\n[LTMED]\nBatch-Size: 8  # small\n\n    out = '100%'\nepochs =\n",
    ],
)
def test_settings_as_people_type_them(text):
    Path("settings.ini").write_bytes(text.encode())
    assert read_config() == {"batch_size": 8, "out": "100%"}


@pytest.mark.parametrize("indent", ["", "    "])
def test_a_list_in_the_settings_goes_on_after_a_comma(indent):
    lines = ["methods = erm,", "crt,", "mine=gcl:mixing=none,", "seeds = 2  # or 3,", "epochs = 4"]
    Path("settings.ini").write_text("[ltmed]\n" + "\n".join(indent + line for line in lines))
    assert read_config() == {"methods": ["erm", "crt", "mine=gcl:mixing=none"], "seeds": 2, "epochs": 4}


def test_the_repositorys_settings_show_each_option_and_set_none():
    file = REPOSITORY / "settings.ini"
    assert set(re.findall(r"^# (\w+) =", file.read_text(), re.MULTILINE)) == set(OPTIONS)
    assert read_config(file) == {} and read_config(file, "monica")["preset"] == "monica"


def test_another_tools_settings_file_is_ignored():
    Path("settings.ini").write_text("[DEFAULT]\nrequirements = one\n    two\nepochs = 3\n")
    assert read_config() == {}


@pytest.mark.parametrize(
    "text", ["epochs = 3", "[ltmed2]\nepochs = 3", "[ltmed]\nepochs = 3\nepochs = 4", "[ltmed]\nepoch = 3"]
)
def test_a_settings_file_that_would_be_misread_is_refused(text):
    Path("settings.ini").write_text(text)
    with pytest.raises(ltmed.LtmedError, match="In settings.ini"):
        read_config()


def test_an_empty_settings_file_sets_nothing():
    Path("empty.ini").touch()
    assert read_config("empty.ini") == {}


def test_predict_names_the_files_that_it_skips(study, tmp_path):
    (write_folder(tmp_path / "new", {"x": 2}) / "notes.txt").touch()
    with pytest.warns(UserWarning, match="notes.txt"):
        assert len(study.model().predict("new")) == 2


def test_a_class_name_that_the_console_cannot_show(tmp_path, monkeypatch):
    write_folder(tmp_path / "scans", {"n\u00e6vus": 10, "other": 10})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
    assert main(["inspect", "scans"]) == 0 and rb"n\xe6vus" in sys.stdout.buffer.getvalue()
