"""Assumptions about cgroups, torchrun, the CUDA allocator, Slurm and the workers of a sweep."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from omegaconf import OmegaConf

import miniatures
from dpbench import UsageError, machine, records
from dpbench.cgroups import list_available_bytes
from dpbench.jobs import inputs
from dpbench.jobs.mechanism import choose_device
from dpbench.measure.isolation import set_allocator_defaults

UNLIMITED_V1 = 2**63 - 4096


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_cgroup_v2_limit_of_an_ancestor_applies(tmp_path):
    files = {
        "proc/cgroup": "0::/slurm/job_7/step_0\n",
        "proc/mountinfo": f"30 22 0:26 / {tmp_path}/c\\040g rw shared:4 - cgroup2 none rw",
        "c g/memory.stat": "anon 9000\n",
    }
    for name, limit, used in [("slurm", "max", 800), ("slurm/job_7", 1000, 300), ("slurm/job_7/step_0", 5000, 100)]:
        files |= {f"c g/{name}/memory.max": f"{limit}\n", f"c g/{name}/memory.stat": f"anon {used}\nfile 650\n"}
    write_files(tmp_path, files)
    assert list_available_bytes(tmp_path / "proc") == [4900, 700]


@pytest.mark.parametrize(("mount_root", "directory"), [("/", "memory/docker/abc"), ("/docker/abc", "memory")])
def test_cgroup_v1_limit_applies_on_a_host_and_in_a_container(tmp_path, mount_root, directory):
    mounts = [
        f"31 22 0:27 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        f"32 22 0:28 {mount_root} {tmp_path}/memory rw - cgroup cgroup rw,memory",
        f"33 22 0:29 / {tmp_path}/unified rw - cgroup2 cgroup2 rw",
    ]
    files = {
        "proc/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n",
        "proc/mountinfo": "\n".join(mounts),
        "memory/memory.stat": f"hierarchical_memory_limit {UNLIMITED_V1}\ntotal_rss 9000\n",
    }
    files[f"{directory}/memory.stat"] = "rss 10\nhierarchical_memory_limit 2000\ntotal_cache 900\ntotal_rss 500\n"
    write_files(tmp_path, files)
    assert min(list_available_bytes(tmp_path / "proc")) == 1500


def test_memory_limit_is_the_least_of_the_cgroups_and_the_host(tmp_path, monkeypatch):
    assert list_available_bytes(tmp_path) == []
    monkeypatch.setattr(machine, "list_available_bytes", lambda: [UNLIMITED_V1, 1000])
    assert machine.safe_memory_bytes() == 800
    monkeypatch.setattr(machine, "list_available_bytes", lambda: [UNLIMITED_V1])
    assert machine.safe_memory_bytes() < psutil.virtual_memory().total


def test_torchrun_rank_selects_only_its_own_gpu(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    assert choose_device("auto") == torch.device("cuda:0")
    for name, value in {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "4", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    assert {choose_device(name) for name in ("auto", "cuda", "cuda:1")} == {torch.device("cuda:3")}
    assert inputs.describe(miniatures.settings("model=convnet", "device=auto"))["hardware"]["gpu"] == "cuda:3"
    assert selected == [0, 3, 3, 3, 3]
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(UsageError, match="lower --nproc-per-node"):
        choose_device("auto")


@pytest.mark.parametrize(
    "given", [{}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}]
)
def test_allocator_default_does_not_override_the_user(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    set_allocator_defaults()
    torch_variables = {name: value for name, value in os.environ.items() if name.startswith("PYTORCH_")}
    assert torch_variables == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize(
    ("arguments", "expected_days"),
    [("submitit_slurm", 30), ("submitit_local", 30), ("submitit_slurm hydra.launcher.timeout_min=30", 3)],
)
def test_submitit_jobs_may_run_for_days(dpbench, arguments, expected_days):
    _, out, _ = dpbench("--cfg", "hydra", "-p", "hydra.launcher", *f"hydra/launcher={arguments}".split())
    launcher = OmegaConf.create(out)
    total_minutes = launcher.timeout_min * (1 + launcher.get("max_num_timeout", 0))
    assert total_minutes // (24 * 60) == expected_days


def run_on_mock_slurm(directory, arguments, is_time_limit_reached):
    """Acts as the scheduler of one job: signals the time limit once, and starts the job again if it is requeued."""
    commands = {
        "sbatch": 'cp "$1" job.tmp && mv job.tmp job.sh && echo "Submitted batch job 7"',
        "srun": 'shift 5 && exec "$@"',  # without --unbuffered, --output FILE and --error FILE
        "scontrol": 'echo "$@" > scontrol.log',
        "sacct": 'echo "JobID|State|NodeList"',
    }
    write_files(directory / "bin", {name: f"#!/bin/sh\n{script}\n" for name, script in commands.items()})
    for name in commands:
        (directory / "bin" / name).chmod(0o700)
    environment = os.environ | {"PATH": f"{directory / 'bin'}:{os.environ['PATH']}"}
    # With this limit, submitit takes a signal at any time for a timeout rather than a preemption.
    launcher_arguments = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=1"]
    command = [sys.executable, "-m", "dpbench", "-m", *arguments, *launcher_arguments]
    launcher = subprocess.Popen(command, cwd=directory, env=environment)
    job_options = {"cwd": directory, "env": environment | {"SLURM_JOB_ID": "7"}, "process_group": 0}
    try:
        wait_until(lambda: list(directory.glob(".dpbench-*/.submitit/7/7_submitted.pkl")))
        job = psutil.Popen(["bash", "job.sh"], **job_options)
        wait_until(lambda: is_time_limit_reached(job))
        (task,) = job.children()
        for process in [task, *task.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR2)
        job.wait(60)
        assert (directory / "scontrol.log").read_text() == "requeue 7\n"
        assert not list(directory.glob("results/local/*.json"))
        subprocess.run(["bash", "job.sh"], check=True, **job_options)
        assert launcher.wait(60) == 0
    finally:
        launcher.kill()


def test_slurm_job_is_requeued_at_its_time_limit_and_finishes(tmp_path):
    arguments = ["job=factorize", "noise=bsr", "noise.bands=100", "steps=1000"]
    run_on_mock_slurm(tmp_path, arguments, lambda job: any(task.children() for task in job.children()))
    (record,) = records.read_all(tmp_path / "results/local")
    assert record["metrics"]["error"] == pytest.approx(12.103, abs=1e-3)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_a_joblib_sweep_stops_every_job(tmp_path, signal_number):
    # Each job takes minutes, in a process of its own that a joblib worker starts.
    sweep = ["-m", "job=factorize", "noise=aof", "steps=2000", "noise.bands=900,1000", "noise.time_limit_s=900"]
    command = [sys.executable, "-m", "dpbench", *sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    launcher = psutil.Popen(command, cwd=tmp_path, process_group=0, stderr=subprocess.DEVNULL)
    workers, jobs = [], []

    def find_running_job():
        with suppress(psutil.Error):
            workers[:] = [child for child in launcher.children() if child.children()]
            descendants = [child for worker in workers for child in worker.children()]
            jobs[:] = [child for child in descendants if sum(child.cpu_times()[:2]) > 1]
        return jobs

    try:
        wait_until(find_running_job)
        launcher.send_signal(signal_number)
        assert launcher.wait(60) == {signal.SIGTERM: 143, signal.SIGKILL: -9}[signal_number]
        wait_until(lambda: not any(map(is_running, workers + jobs)), timeout_s=20)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    assert not list(Path(tmp_path).glob("results/local/*.json"))
