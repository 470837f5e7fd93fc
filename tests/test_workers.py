"""Whatever happens to its processes, a study ends with the rows of a plain run."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from study_files import write_study

import bandprobe as bp


@pytest.fixture(scope="module")
def plain_rows(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    return bp.run(write_study(root), root / "out").per_image()


def wait_for_shards(out, count, alive):
    deadline = time.monotonic() + 240
    while sum(len(files) > 1 for _, _, files in os.walk(out / "store" / "cells")) < count:
        assert alive() and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_killed_at_a_random_moment_carries_on(tmp_path, plain_rows, stop):
    study, out, dice = write_study(tmp_path, "study_files.py:slow"), tmp_path / "out", random.Random(stop)
    command = [sys.executable, "-c", "from bandprobe.cli.main import main; main()", "run", study, "--out", out]
    with subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, stderr=subprocess.PIPE) as process:
        wait_for_shards(out, dice.randint(1, 12), lambda: process.poll() is None)
        time.sleep(dice.random() / 10)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
    partial = bp.load_study(out)
    assert partial.summary["finished"] < partial.summary["cells"]
    assert partial.report().exists()
    assert bp.run(study, out).per_image().equals(plain_rows)


def test_two_workers_give_the_same_rows_though_one_dies(tmp_path, plain_rows, capsys):
    study = write_study(tmp_path, "study_files.py:mortal")
    (tmp_path / "planner").write_text(str(os.getpid()))
    (tmp_path / "armed").touch()
    assert bp.run(study, tmp_path / "out", workers=2).per_image().equals(plain_rows)
    assert capsys.readouterr().err.count("A worker died") == 1


def test_a_ray_run_that_loses_a_node_gives_the_same_rows(tmp_path, plain_rows, monkeypatch, capsys):
    # The last keeps every Ray process on 127.0.0.1. Ray reads it when it is imported.
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.setenv(name, "0")
    utilities = pytest.importorskip("ray.cluster_utils")
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    cluster = utilities.Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    study, out, finished = write_study(tmp_path, "study_files.py:slow"), tmp_path / "out", threading.Event()
    try:
        second = cluster.add_node(**node)

        def lose_node():
            wait_for_shards(out, 1, lambda: not finished.is_set())
            while len(list(tmp_path.glob("loaded-*"))) < 3 and not finished.is_set():  # the planner and both workers
                time.sleep(0.01)
            cluster.remove_node(second, allow_graceful=False)

        (saboteur := threading.Thread(target=lose_node)).start()
        results = bp.run(study, out, ray=cluster.address)
    finally:
        finished.set()
        saboteur.join()
        cluster.shutdown()
    assert results.per_image().equals(plain_rows)
    assert "A worker died" in capsys.readouterr().err
