"""However a run is stopped, the same command ends with the weights and the ε of an unbroken run."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dpbench as library
import miniatures
from dpbench import records
from dpbench.cli.commands import options
from dpbench.jobs import train as job
from dpbench.noise.pcg import draw_pcg_gaussian
from dpbench.noise.variates import draw_gaussian
from dpbench.privacy import bins
from dpbench.privacy.planning import NOISES
from dpbench.privacy.storing import restore_plan
from dpbench.report.tables import tables
from dpbench.training.checkpoints import Checkpoints, read_state, restore
from test_cli import stored
from test_training import squares

SAMPLES = Path(__file__).with_name("samples")


class Stopped(Exception):
    pass


@pytest.fixture(autouse=True)
def quick_accountant(monkeypatch):
    monkeypatch.setattr(bins, "MOST_SAMPLES", 2**15)
    monkeypatch.setattr(bins, "ENTROPY", bins.ENTROPY)  # a given key sets it


def small_run(folders, *overrides):
    data = f"data_dir={folders.data}", "task=sst2", "batch_size=24", "model.dropout=true", "device=cpu"
    return ["job=train", f"model={folders.roberta}", *data, *overrides]


def saved_weights(folder):
    (file,) = Path(folder).rglob("*.safetensors")
    return load_file(file)


def assert_same(first, second):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=0)


def train(settings, folder, stop_at=None):
    step = job.Run._step

    def stopping(self, number):
        if number == stop_at:
            raise Stopped
        step(self, number)

    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.Run, "_step", stopping)
        return job.train(settings, folder / "model", folder / "state.pt")


@pytest.mark.parametrize(
    "mechanism",
    [
        *(f"noise={noise}" for noise in NOISES),
        "noise=bisr noise.regenerate=true",
        "noise=lmo noise.released=2 tuning=lora",
        "tuning=two-phase",
        "tuning=two-phase noise=aof",
    ],
)
def test_a_resumed_run_is_the_unbroken_one(folders, tmp_path, mechanism):
    overrides = "steps=6", "noise.bands=3", "checkpoint_every=1", "eval_every=3", "privacy.key=test"
    settings = miniatures.settings(*small_run(folders, *overrides, *mechanism.split()))
    whole = train(settings, tmp_path / "whole")
    for step in (2, 4):  # the second phase starts at step 2
        with pytest.raises(Stopped):
            train(settings, tmp_path / "broken", step)
    resumed = train(settings, tmp_path / "broken")
    assert_same(tmp_path / "whole/model", tmp_path / "broken/model")
    assert resumed["privacy"] == whole["privacy"] and resumed["metrics"]["curve"] == whole["metrics"]["curve"]
    assert (whole["privacy"]["epsilon"], whole["privacy"]["private"]) == (float("inf"), False)


def test_a_secret_run_resumes_with_its_own_key_and_plan_and_leaks_neither(folders, tmp_path, monkeypatch, capfd):
    settings = miniatures.settings(*small_run(folders, "steps=4", "noise=bisr", "noise.bands=2"))
    with pytest.raises(Stopped):
        train(settings, tmp_path / "first", 2)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    state = torch.load(tmp_path / "first/state.pt")
    monkeypatch.setattr(job.planning, "plan", None)
    results = [train(settings, tmp_path / name) for name in ("first", "second")]
    assert_same(tmp_path / "first/model", tmp_path / "second/model")
    assert 7.9 < results[0]["privacy"]["epsilon"] == state["plan"]["bound"][0] <= 8
    shown = repr([results, capfd.readouterr()]).encode()
    shown += b"".join(each.read_bytes() for each in (tmp_path / "first/model").iterdir())
    assert state["key"].encode() not in shown and bytes.fromhex(state["key"]) not in shown


@pytest.mark.parametrize(("stop_at", "message"), [(2, "cannot write the checkpoint"), (None, "cannot save")])
def test_a_full_disk_costs_nothing(folders, tmp_path, stop_at, message):
    settings = miniatures.settings(*small_run(folders, "steps=4", "privacy.key=test"))
    train(settings, tmp_path / "whole")
    with pytest.raises(Stopped) if stop_at else nullcontext():
        train(settings, tmp_path / "broken", stop_at)
    shutil.rmtree(tmp_path / "broken/model", ignore_errors=True)  # as if killed after the last checkpoint
    before, limits = (tmp_path / "broken/state.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
    try:
        with pytest.raises(library.UsageError, match=f"{message}.*too large"):
            train(settings, tmp_path / "broken")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in (tmp_path / "broken").iterdir()] == [before]
    train(settings, tmp_path / "broken")
    assert_same(tmp_path / "whole/model", tmp_path / "broken/model")


def start(arguments):
    command = [sys.executable, "-m", "dpbench", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)


def kill_when(process, condition):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.0005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def test_killed_runs_resume_and_refuse_changes(dpbench, folders, tmp_path):
    shutil.copytree(folders.data, tmp_path / "data")
    run = small_run(folders, "data_dir=data", "noise=bsr", "steps=30", "privacy.key=hunter2", "checkpoint_dir=secret")
    run.append("checkpoint_every=1")

    def found(pattern):
        return list(tmp_path.glob(pattern))

    kill_when(start(run), lambda: found("secret/*/state.pt") and found("secret/*/.state*.tmp"))  # amid a checkpoint
    assert {each.stat().st_mode & 0o077 for each in found("secret/*") + found("secret/*/*")} == {0}

    code, _, err = dpbench(*run, "optimizer.lr=0.1")
    assert code == 2 and "other settings" in err and "optimizer.lr" in err
    (tmp_path / "data/sst2/train.parquet").rename(tmp_path / "kept")
    shutil.copy(tmp_path / "data/sst2/validation.parquet", tmp_path / "data/sst2/train.parquet")
    code, _, err = dpbench(*run)
    assert code == 2 and "training data has changed" in err
    (tmp_path / "kept").replace(tmp_path / "data/sst2/train.parquet")

    kill_when(start(run), lambda: found("results/local/models/.*.tmp"))  # amid saving the model
    assert "resuming after step 30" in start(run).communicate()[0]
    assert not found("secret/*") and len(found("results/local/models/*")) == 1
    assert dpbench(*run, "results_dir=unbroken")[0] == 0
    assert_same(tmp_path / "results", tmp_path / "unbroken")
    (record,) = stored(tmp_path)
    assert record["privacy"] == json.loads(found("unbroken/*.json")[0].read_text())["privacy"]
    assert 7.99 < record["privacy"]["epsilon_with_a_secret_key"] <= 8 and "hunter2" not in json.dumps(record)


def test_two_processes_with_one_command_spend_epsilon_once(dpbench, folders, tmp_path):
    run = small_run(folders, "steps=2", "checkpoint_dir=secret")
    other = start(run)
    while not list(tmp_path.glob("secret/*/lock")) and other.poll() is None:
        time.sleep(0.01)
    code, out, err = dpbench(*run)
    assert "record:" in other.communicate()[0] and (code, other.returncode) == (0, 0)
    assert "waiting" in err and "already run" in out and len(list(tmp_path.glob("results/local/models/*"))) == 1


def sample_trainer(plan, key=None):
    model = torch.nn.Linear(3, 2)
    torch.nn.utils.vector_to_parameters(torch.linspace(-1, 1, 8), model.parameters())
    data, optimizer = {"x": torch.arange(36.0).view(12, 3).sin()}, torch.optim.AdamW(model.parameters(), lr=0.1)
    return library.Trainer(library.Clipper(model), squares, data, plan, optimizer, key=key)


def resume_sample(path):
    state = read_state(path, {"train": "sample"})
    trainer = sample_trainer(restore_plan(state["plan"]))
    restore(trainer, state)
    return trainer, state


def test_format_1_checkpoint_keeps_its_weights_partition_and_epsilon():
    """The expected values in these tests are those of the release that wrote the samples."""
    trainer, state = resume_sample(SAMPLES / "checkpoint-1.pt")
    assert trainer.steps_taken == 3 and torch.equal(trainer.noise.buffers, state["noise"])
    torch.testing.assert_close(trainer.clipper.model.state_dict(), state["parameters"], rtol=0, atol=0)
    every_member = replace(trainer.plan.sampler, batch_size=4)
    parts = [every_member.sample(step, trainer.noise.key).tolist() for step in range(3, 6)]
    assert parts == [[3, 5, 6, 7], [1, 2, 4, 9], [0, 8, 10, 11]]
    while trainer.steps_taken < trainer.plan.steps:
        trainer.step()
    assert trainer.privacy["epsilon"] == pytest.approx(1.6214618530979654)


def test_format_1_checkpoint_regenerates_its_old_draws_and_takes_new_ones_from_the_cipher(tmp_path):
    trainer, _ = resume_sample(SAMPLES / "checkpoint-1-regenerated.pt")
    trainer.step()
    Checkpoints(tmp_path / "state.pt", trainer, {"train": "sample"}, None).write({})
    trainer, _ = resume_sample(tmp_path / "state.pt")  # the migration must outlast a further checkpoint
    plan, key = trainer.plan, trainer.noise.key
    assert [plan.sample(step, key).tolist() for step in (3, 4, 5)] == [[5, 6, 11], [9, 10], [0, 1, 3, 4]]
    noise, new_draw = torch.empty(32), torch.empty(32)
    trainer.noise.draw(3, noise, 1 / plan.noise_scale)
    draw_gaussian(new_draw, 1.0, key.child("step", 3).child("noise"))
    old_draws = torch.tensor([[-0.706034064, -0.431197971], [0.708048999, -0.494527668]])  # of steps 2 and 1
    torch.testing.assert_close(noise[:2], new_draw[:2] + torch.tensor([-0.5, -0.125]) @ old_draws)
    assert plan.epsilon == 0.5601578935450591


def test_format_1_checkpoint_accepts_corrected_evaluation_data_but_no_other_training_data():
    assert read_state(SAMPLES / "checkpoint-1.pt", {"train": "sample", "eval": "corrected"})["steps_taken"] == 3
    with pytest.raises(library.UsageError, match=r"training data has changed.*task\.columns"):
        read_state(SAMPLES / "checkpoint-1.pt", {"train": "other"})


def test_seed_gives_the_initial_weights_of_format_1():
    """A checkpoint stores no frozen weight, so a random one must be drawn again exactly."""
    weights = torch.empty(2**20 + 2**17 + 5)
    draw_pcg_gaussian(weights, 0.02, library.Key(b"sample"))
    expected = [0.038893886, -0.0010254518, 0.010229179, -0.00226517]
    assert weights[[0, 2**16, 2**20, -1]].tolist() == pytest.approx(expected, rel=1e-5)


def test_unreadable_checkpoints_are_refused(tmp_path):
    state = torch.load(SAMPLES / "checkpoint-1.pt")
    torch.save(state | {"format": 99}, tmp_path / "later.pt")
    torch.save(state | {"noise": torch.ones(2**16)}, tmp_path / "whole.pt")
    content = (tmp_path / "whole.pt").read_bytes()
    (tmp_path / "truncated.pt").write_bytes(content[:999])
    (tmp_path / "zeroed.pt").write_bytes(content[: 2**16] + bytes(2**16) + content[2**17 :])
    assert read_state(tmp_path / "whole.pt", {"train": "sample"})["noise"].all()
    for name, message in {"later.pt": "upgrade dpbench", "truncated.pt": "cannot read", "zeroed.pt": "CRC"}.items():
        with pytest.raises(library.UsageError, match=message):
            read_state(tmp_path / name, {"train": "sample"})


def test_records_of_format_1_open():
    found = records.read_all(SAMPLES / "records-1")
    assert {each["job"] for each in found} == {*options("job")}
    assert all(table.row_count for table in tables(found))
