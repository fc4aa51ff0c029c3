"""Several processes, executors and Dask, and what happens when something breaks."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
import several_processes
import torch
from conftest import TINY, blobs, stages, write_folder
from distributed import LocalCluster

import ltmed
from ltmed import LtmedError, Part, Recipe, Stage
from ltmed.cli import main
from ltmed.losses.cross_entropy import CrossEntropy
from ltmed.study import workers
from ltmed.train import snapshots
from ltmed.train.engine import Engine

pytestmark = pytest.mark.usefixtures("without_report_page")

FLAGS = [f"--{name}={value}" for name, value in TINY.items() if name != "progress"]
LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
METHODS = "erm,crt,ncm,mislas,focal"


@pytest.fixture(autouse=True)
def _one_thread():
    """As workers have, so that results are equal bit for bit."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def alone(data):
    return ltmed.compare(data, METHODS, 2, out="alone", **TINY)


def assert_same(study, other):
    assert list(study.runs) == list(other.runs)
    for run in study.runs:
        assert np.array_equal(study.predictions(*run)["test_logits"], other.predictions(*run)["test_logits"])
    assert not [path for path in study.folder.rglob("*") if "partial" in path.name or path.suffix == ".epoch"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_two_processes_train_as_one():
    images, labels = blobs([70, 230, 90, 80])
    np.savez("pooled.npz", images=images, labels=labels)
    methods = "mislas,ldam_drw,difficulty,seesaw,dro_lt,sam,manifold_mixup,supcon,moco_v2,bbn,ride,m2m,crest"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", several_processes.__file__, "two", methods]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=300)
    several_processes.train("one", methods)
    one, two = ltmed.load_study("one"), ltmed.load_study("two")
    for method in methods.split(","):
        for ours, theirs in zip(stages(one, method), stages(two, method), strict=True):
            losses = [[epoch["loss"] for epoch in stage.facts["history"]] for stage in (ours, theirs)]
            np.testing.assert_allclose(*losses, rtol=5e-4, err_msg=method)
            for name in ("backbone", "head"):
                torch.testing.assert_close(theirs.tensors(name), ours.tensors(name), atol=2e-3, rtol=2e-3, msg=method)
    # Rounding alone shows that the work was divided.
    assert not np.array_equal(*(study.predictions("ride")["test_logits"] for study in (one, two)))


def test_a_notebook_launches_two_processes():
    images, labels = blobs([70, 230, 90, 80])
    np.savez("pooled.npz", images=images, labels=labels)
    code = f"""from accelerate import notebook_launcher
from several_processes import train
notebook_launcher(train, ("two", "fit"), num_processes=2, use_port="{free_port()}")"""
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=300)
    several_processes.train("one", "fit")
    np.testing.assert_array_equal(np.load("two-0.npy"), np.load("two-1.npy"))
    np.testing.assert_allclose(np.load("two-0.npy"), np.load("one-0.npy"), atol=2e-3)


def test_any_executor_computes_each_stage_once(data, alone, monkeypatch):
    computed, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: computed.append(threading.current_thread()) or run(*given))
    with ThreadPoolExecutor(3) as executor:
        assert_same(ltmed.compare(data, METHODS, 2, out="threads", executor=executor, **TINY), alone)
    assert len(computed) == 2 * 6 and threading.main_thread() not in computed


def test_workers_get_no_names_and_report_a_failed_run(pooled):
    class Exploding(CrossEntropy):
        def per_sample(self, logits, targets):
            return super().per_sample(logits, targets) / 0

    sent = workers.without_images(pooled)
    assert {*sent.table, *sent.source.table} == {"split", "label"} and not len(sent.source.images)
    methods = ["pseudo_label", Recipe("bad", (Stage(loss=Part(Exploding)),))]
    study = ltmed.compare(pooled, methods, 1, workers=2, out="workers", **TINY)
    assert "inf at step 1" in study.runs["bad", 0]["error"] and study.winner == "pseudo_label"


def kill_at_a_snapshot(folder, victim):
    """Kill a process while a stage is under way."""

    def watch():
        deadline = time.monotonic() + 120
        while not list(Path(folder).glob("stages/*.epoch")) and time.monotonic() < deadline:
            time.sleep(0.002)
        os.kill(victim(), signal.SIGKILL)

    (thread := threading.Thread(target=watch)).start()
    return thread


def test_a_dask_cluster_outlives_a_worker(archive, alone):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster:
        first = cluster.workers[0].pid
        killer = kill_at_a_snapshot("dask", lambda: first)
        words = ["compare", str(archive), f"--methods={METHODS}", "--seeds=2", "--out=dask", *FLAGS]
        assert main([*words, "--scheduler", cluster.scheduler_address]) == 0
        killer.join()
        assert cluster.workers[0].pid != first
    assert_same(ltmed.load_study("dask"), alone)


def test_a_dead_local_worker_is_named_and_the_study_resumes(data, alone):
    def worker():
        return next(child.pid for child in psutil.Process().children() if "LokyProcess" in str(child.cmdline()))

    killer = kill_at_a_snapshot("local", worker)
    with pytest.raises(LtmedError, match="A worker died. Run the same command again"):
        ltmed.compare(data, METHODS, 2, out="local", workers=2, **TINY)
    killer.join()
    assert_same(ltmed.compare(data, METHODS, 2, out="local", **TINY), alone)


def test_a_full_disk_is_named_and_the_study_resumes(data, alone):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        with pytest.raises(LtmedError, match="^Cannot write full/stages.*Free space"):
            ltmed.compare(data, METHODS, 2, out="full", **TINY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(ltmed.compare(data, METHODS, 2, out="full", **TINY), alone)


def test_twenty_interrupts_lose_an_epoch_each_at_most(data, monkeypatch):
    options, steps, run = TINY | {"epochs": 12, "size": 8}, [], Engine.run
    stops, per_epoch = np.cumsum(np.random.default_rng(0).integers(1, 16, 20)).tolist(), 7

    def counting(engine, stage, seed, earlier, folder, after_step):
        def step():
            steps.append(stage)
            if len(steps) in stops:
                raise KeyboardInterrupt

        return run(engine, stage, seed, earlier, folder, step)

    undisturbed = ltmed.compare(data, "ldam_drw,mislas", 1, out="whole", **options)
    needed = per_epoch * sum(len(undisturbed.history(method)) for method in ("ldam_drw", "mislas"))
    monkeypatch.setattr(Engine, "run", counting)
    monkeypatch.setattr(snapshots, "WRITES_APART", 0)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            ltmed.compare(data, "ldam_drw,mislas", 1, out="stopped", **options)
    assert_same(ltmed.compare(data, "ldam_drw,mislas", 1, out="stopped", **options), undisturbed)
    assert needed < len(steps) <= needed + 20 * per_epoch


@pytest.mark.parametrize("state", [deque(), Random(0), np.array(["text"]), np.random.default_rng(0)])
def test_a_part_whose_state_cannot_be_stored_gets_no_snapshot(state):
    layer = torch.nn.Linear(1, 1)
    layer.state, layer.order = state, np.arange(3)[::-1]
    saver = snapshots.Snapshots(Path("one.epoch"), torch.device("cpu"))
    saver.resume(layer)
    saver.save(1)
    assert not Path("one.epoch").exists()


def test_a_finished_study_returns_at_once_unless_a_file_is_missing(data, alone, monkeypatch):
    monkeypatch.undo()  # This test does open the page.
    Path("alone/report.html").unlink()
    assert ltmed.compare(data, METHODS, 2, out="alone", **TINY).report in Path("alone/report.html").read_text()
    monkeypatch.setattr(Engine, "__init__", None)
    assert ltmed.compare(data, METHODS, 2, out="alone", **TINY).winner == alone.winner


def test_renamed_files_are_not_taken_for_a_finished_study():
    root = write_folder(Path("scans"), {"a": 20, "b": 10})
    ltmed.compare(root, "erm", 1, out="study", **TINY)
    for file in list(root.glob("*/*.png")):
        file.rename(file.with_name(f"new{file.name}"))
    assert "a/new0.png" in (ltmed.compare(root, "erm", 1, out="study", **TINY).folder / "split.csv").read_text()


def test_a_lost_cluster_is_named(data):
    class Lost(Executor):
        def submit(self, *task):
            (future := Future()).cancel()
            return future

    with pytest.raises(LtmedError, match="lost its scheduler"):
        ltmed.compare(data, "erm", executor=Lost(), **TINY)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"executor": "dask"}, "must be a concurrent"), ({"workers": 2, "scheduler": "x"}, "only one of")],
)
def test_a_bad_executor_is_refused(options, message, data):
    with pytest.raises(LtmedError, match=message):
        ltmed.compare(data, "erm", **options, **TINY)


@pytest.mark.gpu
def test_a_gpu_resumes_and_shares_itself(data, monkeypatch):
    options, save = TINY | {"device": "cuda", "precision": "fp16"}, snapshots.Snapshots.save
    whole = ltmed.compare(data, METHODS, 1, out="whole", workers=2, **options)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(snapshots.Snapshots, "save", lambda *given: sys.exit(save(*given)))
        ltmed.compare(data, METHODS, 1, out="stopped", **options)
    assert_same(ltmed.compare(data, METHODS, 1, out="stopped", **options), whole)
