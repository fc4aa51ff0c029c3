"""Streaming, ONNX, the model card, and what a model must not hold."""

import json
import pickle
import subprocess
import sys
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import TINY, split_images, write_dicom, write_images

import ltmed
from ltmed import LtmedError
from ltmed.cli import main
from ltmed.data.images import to_square


def test_prediction_streams(study, data):
    tables = list(islice(study.model().stream(repeat(data.source.images[0])), 2))
    assert tables[1]["image"].iloc[0] == str(len(tables[0])) and pd.concat(tables)["prediction"].nunique() == 1


def test_a_failed_prediction_keeps_the_earlier_table(study):
    Path("out.csv").write_text("earlier")
    assert main(["predict", str(study.folder), "mistyped", "--out", "out.csv"]) == 2
    assert Path("out.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 1


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_broken_file_gets_its_reason_and_the_others_their_answers(batch_size, study, monkeypatch, capsys):
    monkeypatch.setattr("ltmed.deploy.predictor.evaluation_batch", lambda *_: batch_size)
    write_images(Path(), ["a.png", "b.png"])
    Path("empty.png").touch()
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:60])
    names, model = ["empty.png", "a.png", "cut.png", "gone.png", "b.png"], study.model()
    options = {"costs": 1 - np.eye(4), "coverage": 0.8}
    with pytest.warns(UserWarning) as warned:
        table, alone = (model.predict(given, **options) for given in (names, names[1::3]))
    assert any("'empty.png', 'cut.png', 'gone.png'" in str(one.message) for one in warned)
    pd.testing.assert_frame_equal(table.iloc[1::3].reset_index(drop=True), alone, atol=1e-5)
    broken = table.iloc[[0, 2, 3]]
    assert broken[["prediction", *model.classes, "decision", "prediction_set"]].isna().all(axis=None)
    assert broken["unfamiliar"].all() and "truncated" in broken["error"][2] and "No such file" in broken["error"][3]

    assert main(["predict", str(study.folder), *names, "--out", "out.csv"]) == 1
    written = pd.read_csv("out.csv", keep_default_na=False)
    assert written[["image", "error"]].equals(table[["image", "error"]]) and "'cut.png'" in capsys.readouterr().err


def test_a_model_knows_its_study_but_does_not_save_it(study, data):
    own = [study.model(), ltmed.load_model(study.folder), ltmed.load_model(study.folder / "model")]
    assert [model.study_folder for model in own] == [study.folder] * 3
    assert ltmed.load_model(own[0].save("model")).study_folder is None
    assert study.folder.name not in Path("model/model.json").read_text()
    assert ltmed.fit(data, "erm", **TINY | {"epochs": 1}).study_folder is None


@pytest.mark.parametrize(
    ("which", "source", "method"),
    [
        ("study", "data", "disalign"),
        ("findings_study", "findings", "erm"),
        *(("every", "pooled", name) for name in ("ride_routed", "elf", "knn")),
    ],
)
def test_onnx_gives_the_predictions_of_torch(which, source, method, request):
    model, data = request.getfixturevalue(which).model(method), request.getfixturevalue(source)
    assert main(["export", str(model.save("model"))]) == 0
    session, images = onnxruntime.InferenceSession("model.onnx"), split_images(data, "test")
    squares = np.stack([to_square(image, model.description["preprocessing"]["stored_side"], 3) for image in images])
    # A blank image, one in grey and one upside down join them, so that each check has something to flag.
    grey = squares[0].mean(2, keepdims=True).repeat(3, 2).astype(np.uint8)
    squares = np.concatenate([squares, [0 * grey + 200, grey, squares[0, ::-1]]])
    probabilities, said, flags = session.run(["probabilities", "prediction", "unfamiliar"], {"images": squares})
    table, names = model.predict(squares), np.array(data.classes)
    np.testing.assert_allclose(probabilities, table[data.classes], atol=1e-4)
    assert table["prediction"].tolist() == ["|".join(np.atleast_1d(names[row])) for row in said]
    assert flags.tolist() == table["unfamiliar"].tolist() and flags[-3] and not flags.all()
    options = {"prevalence": "uniform"}
    tables = [one.predict(images, **options) for one in (ltmed.load_model("model.onnx"), model)]
    pd.testing.assert_frame_equal(*tables, atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == data.classes
    assert str(Path(torch.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_an_onnx_file_predicts_without_torch(study):
    study.model("erm").export_onnx("model.onnx")
    write_images(Path(), ["a.png"])
    code = """import sys, ltmed.cli
assert ltmed.cli.main(["predict", "model.onnx", "a.png"]) == 0 and "torch" not in sys.modules"""
    assert "a.png," in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_an_export_that_differs_is_not_written(study):
    model = study.model("erm")
    model.network.head.bias = torch.nn.Parameter(torch.tensor([50.0, 0, 0, 0]))
    with pytest.raises(LtmedError, match="differs from torch"):
        model.export_onnx("model.onnx")
    assert not list(Path().iterdir())


def test_the_card_gives_each_classs_result(study, data):
    labels, predictions = study.outcome("erm", 1)
    recall = 100 * (predictions[labels == 1] == 1).mean()
    assert f"| common | 70 | 20 | {recall:.1f} |" in study.model("erm", 1).card
    assert "validation images" in ltmed.fit(data, **TINY).card


def test_a_model_and_a_report_name_no_file_or_patient_and_nothing_is_unpickled(monkeypatch):
    generator, names = np.random.default_rng(0), [f"Smith{number}" for number in range(40)]
    for number, name in enumerate(names):
        write_dicom(f"Jones/{name}.dcm", generator.integers(0, 255, (8, 8), np.uint8), PatientID=f"MRN47{number}")
    table = pd.DataFrame(
        {"file": [*names, "Smith99"], "label": ["", *"ab" * 20], "patient": [f"Doe{n}" for n in range(41)]}
    )
    ltmed.compare("Jones", "erm,ncm", 1, labels=table, drop_unusable=True, out="study", **TINY)
    saved = b"".join(path.read_bytes() for path in Path("study/model").iterdir())
    page = "".join(part.partition('"')[2] for part in ('"' + Path("study/report.html").read_text()).split("base64,"))
    assert (
        not [word for word in ("Smith", "MRN47", "Doe1") if word.encode() in saved or word in page]
        and b"Jones" not in saved
    )

    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    assert (
        len(ltmed.load_study("study").model("ncm").predict("Jones"))
        == len(ltmed.load_model("study").predict("Jones"))
        == 40
    )
