"""Several processes: one run under torchrun, and sweeps under Hydra's launchers."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import miniatures
from dpbench.jobs import devices
from test_cli import stored
from test_resume import saved_weights, small_run


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launcher, *rendezvous, *map(str, arguments)], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_train_as_one_does():
    assert torchrun(Path(__file__).with_name("on_two_ranks.py")).count("agreed") == 2


@pytest.mark.parametrize("spread", ["noise=bsr shard=false", "mech=lora shard=true"])
def test_torchrun_gives_the_model_and_the_epsilon_of_one_process(dpbench, folders, tmp_path, spread):
    mechanism, sharding = spread.split()
    run = small_run(folders, mechanism, "steps=4", "privacy.key=test", "micro_batch_tokens=64")
    assert torchrun("-m", "dpbench", *run, sharding).count("record:") == 1
    assert dpbench(*run, "results_dir=alone")[0] == 0
    torch.testing.assert_close(saved_weights(tmp_path / "results"), saved_weights(tmp_path / "alone"))
    (record,), (alone,) = stored(tmp_path), tmp_path.glob("alone/*.json")
    assert record["privacy"] == json.loads(alone.read_text())["privacy"] and record["metrics"]["processes"] == 2


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_launcher_runs_a_sweep(tmp_path, launcher):
    sweep = "-m", "job=factorize", "noise=bsr", "noise.bands=100", "steps=0,1000"
    command = [sys.executable, "-m", "dpbench", *sweep, *f"hydra/launcher={launcher}".split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "12.1032" in done.stdout and "steps must be" in done.stderr
    assert sorted(each["status"] for each in stored(tmp_path)) == ["error", "ok"]
    assert [each.name for each in tmp_path.iterdir()] == ["results"]


def test_each_gpu_has_one_cell_at_a_time(monkeypatch):
    monkeypatch.setattr(devices, "isolated", lambda function: ["first", "second"])
    settings, third = miniatures.settings("job=train", "device=auto"), []

    def wait_for_one():
        with devices.own_device(settings) as placed:
            third.append(placed.device)

    waiting = threading.Thread(target=wait_for_one)
    with devices.own_device(settings) as first:
        with devices.own_device(settings) as second:
            waiting.start()
            waiting.join(3 * devices.POLL_S)
            assert (first.device, second.device, third) == ("cuda:0", "cuda:1", [])
        waiting.join()
    assert third == ["cuda:1"]
