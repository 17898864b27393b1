"""The (ε, δ) of earlier runs, on the initial weights or on the same data, is printed, recorded and added up."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import torch

import miniatures
from dpbench import UsageError, records
from dpbench.jobs import cell, inputs
from dpbench.jobs import train as train_job
from dpbench.jobs.history import DataHistory
from dpbench.jobs.slots import claim_slot
from dpbench.jobs.workload import Workload
from dpbench.models.lineage import find_earlier_runs
from dpbench.privacy.composition import RunBudget
from dpbench.settings import ModelSettings

SAMPLE_RECORD = next((Path(__file__).with_name("samples") / "records-1").glob("train-*"))


compose_settings = cache(miniatures.settings)


class Interrupted(Exception):
    pass


def call_in_process(function, *args, **options):
    """Replaces `isolated`, to save starting a process and to let a test patch the job."""
    return {"describe": inputs.describe, "train": train_job.train}[function.partition(":")[2]](*args)


def write_reviews(path, row_count=40):
    rows = [
        f"it was {'great' if index % 2 else 'terrible'} {index},{'pos' if index % 2 else 'neg'}"
        for index in range(row_count)
    ]
    Path(path).write_text("\n".join(["text,label", *rows]) + "\n")


@pytest.fixture
def train(folders, tmp_path, monkeypatch, capfd):
    """Runs job=train on reviews.csv, and returns its outcome and its standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(cell, "isolated", call_in_process)
    monkeypatch.setattr(Workload, "check", lambda self, accumulator: {})  # most of a tiny run's time
    write_reviews("reviews.csv")
    take_step = train_job.Run._step

    def run_training(*overrides, interrupt_at=None):
        def take_step_or_interrupt(self, step):
            if step == interrupt_at:
                raise Interrupted
            take_step(self, step)

        monkeypatch.setattr(train_job.Run, "_step", take_step_or_interrupt)
        # Full batches make the accountant analytic, and fast.
        arguments = ["job=train", "task=text", "task.path=reviews.csv", f"model={folders.roberta}", "batch_size=40"]
        arguments += ["steps=2", "privacy.epsilon=1", "device=cpu", "mech=bitfit", *overrides]
        capfd.readouterr()
        settings = compose_settings(*{argument.partition("=")[0]: argument for argument in arguments}.values())
        return cell.run_cell(settings, in_sweep=False), capfd.readouterr().err

    return run_training


def get_model_directory(outcome):
    return (outcome.path.parent / outcome.record["model_dir"]).resolve()


def read_manifest(directory):
    return json.loads((directory / "dpbench.json").read_text())


def write_released_manifest(directory, source, epsilon):
    """A manifest without `run`, as version 0.1.0 wrote it."""
    manifest = {
        "format": 1,
        "loader": "transformers",
        "model": {"name": "base", "library": "transformers", "source": str(source), "shape": {}, "batch_norm": None},
        "head": {"kind": "masked", "classes": None, "image_size": None, "pad_token_id": None, "labels": None},
        "new_layers": [],
        "tuning": {"kinds": ["full"], "biases": ["mlp"], "rank": 16, "targets": None, "full_share": 0.0},
        "privacy": {"epsilon": epsilon, "delta": 1e-6},
    }
    directory.mkdir(exist_ok=True)
    (directory / "dpbench.json").write_text(json.dumps(manifest))
    return directory


def list_earlier_epsilons(source):
    return [run.epsilon for run in find_earlier_runs(ModelSettings(source=str(source), pretrained=True))]


def test_run_prints_and_records_its_training_data(train):
    outcome, err = train()
    for line in ("input columns: ['text']", "label column: 'label'", "['neg', 'pos']", "unit of privacy: one example"):
        assert line in err.partition("steps of about")[0]
    description, privacy = outcome.record["training_data"], outcome.record["privacy"]
    assert (description["columns"], description["label_column"]) == (["text"], "label")
    assert description["labels"] == ["neg", "pos"] and f"format: {description['format']}" in err
    assert (privacy["unit"], privacy["delta"]) == ("example", 1e-5)
    assert "trained on before" not in err and "earlier_runs" not in privacy


def test_chain_of_models_carries_every_run(train, tmp_path):
    first, _ = train()
    second, err = train(f"model={get_model_directory(first)}", "privacy.epsilon=2")
    assert "ε = 1.000 at δ = 1e-05, on the same data" in err and "total with this run: ε = 3.000 at δ = 2e-05" in err
    assert second.record["data_total"]["run_count"] == 2
    shutil.rmtree(get_model_directory(first))

    write_reviews("other.csv", row_count=42)
    overrides = "privacy.epsilon=4", "task.path=other.csv", "batch_size=42", "mech=lora"
    third, err = train(f"model={get_model_directory(second)}", *overrides)
    assert "overlap with this data is unknown" in err and "ε = 7.000 at δ = 3e-05, which holds even if" in err
    manifest = read_manifest(get_model_directory(third))
    privacy = manifest["privacy"]
    assert manifest["loader"] == "peft" and privacy == records.read(third.path)["privacy"]
    assert (privacy["epsilon"], privacy["delta"]) == pytest.approx((7, 3e-5), rel=1e-3)
    assert privacy["this_run"] == pytest.approx({"epsilon": 4, "delta": 1e-5}, rel=1e-3)
    assert [run["data_overlap"] for run in privacy["earlier_runs"]] == ["unknown", "unknown"]
    assert list_earlier_epsilons(get_model_directory(third)) == pytest.approx([1, 2, 4], rel=1e-3)

    workload = Workload(
        miniatures.settings("job=train", "task=text", "task.path=other.csv", f"model={get_model_directory(second)}")
    )
    plain_hashes = inputs.fingerprints(workload)
    shared_text = json.dumps(manifest) + third.path.read_text()
    assert plain_hashes["train"][:12] not in shared_text and plain_hashes["model"] not in shared_text


@pytest.mark.parametrize("override", ["mech=nonprivate", "privacy.key=known"])
def test_non_private_base_model_gives_infinite_epsilon(train, override):
    base, _ = train(override)
    outcome, err = train(f"model={get_model_directory(base)}")
    assert "total with this run: ε = ∞" in err
    assert read_manifest(get_model_directory(outcome))["privacy"]["epsilon"] == "inf"
    assert records.read(outcome.path)["privacy"]["epsilon"] == "inf"


def test_released_manifests_and_adapters_are_traced_to_their_base(folders, tmp_path):
    first = write_released_manifest(tmp_path / "train-a-text-full-0123456789ab-abcdef", folders.roberta, 1.5)
    second = write_released_manifest(tmp_path / "second", first, 2.5)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(second)}))
    assert list_earlier_epsilons(folders.roberta) == []
    assert list_earlier_epsilons(second) == list_earlier_epsilons(tmp_path / "adapter") == [1.5, 2.5]
    assert find_earlier_runs(ModelSettings(source=str(second), pretrained=False)) == []
    shutil.rmtree(first)
    assert list_earlier_epsilons(second) == [math.inf, 2.5]
    assert list_earlier_epsilons(write_released_manifest(second, second, 2.5)) == [math.inf, 2.5]
    write_released_manifest(second, folders.roberta, -1)
    with pytest.raises(UsageError, match=r"'privacy\.epsilon' is not a non-negative number"):
        list_earlier_epsilons(second)


def test_manifest_of_a_hub_model_is_read(folders, tmp_path, monkeypatch):
    assert list_earlier_epsilons("owner/model") == []
    snapshot = write_released_manifest(tmp_path / "snapshot", folders.roberta, 3.0)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name: snapshot / name)
    assert list_earlier_epsilons("owner/model") == [3.0]


def test_repeated_training_reports_the_total(train, monkeypatch):
    train()
    outcome, err = train()
    assert outcome.reused and err == ""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    _, err = train()
    assert "this data was trained on before, by 1 run; the total with this run is ε = 2.000 at δ = 2e-05" in err

    shutil.copy("reviews.csv", "copy.csv")
    outcome, err = train("task.path=copy.csv", "results_dir=elsewhere")
    assert "by 2 runs; the total with this run is ε = 3.000 at δ = 3e-05" in err
    assert outcome.record["data_total"] == pytest.approx({"epsilon": 3, "delta": 3e-5, "run_count": 3}, rel=1e-3)
    assert outcome.record["privacy"]["epsilon"] <= 1

    write_reviews("reviews.csv", row_count=42)
    assert "may have been trained on before, by 2 runs" in train("batch_size=42", "results_dir=edited")[1]


def test_unfinished_run_counts_once_and_only_after_an_evaluation(train):
    overrides = "steps=3", "eval_every=2"
    for interrupt_at, expected_count in ((1, 0), (2, 1), (2, 1)):
        with pytest.raises(Interrupted):
            train(*overrides, interrupt_at=interrupt_at)
        assert len(list(Path("state/dpbench/history").glob("data-*/*.json"))) == expected_count
    assert "by 1 run; the total with this run is ε = 2.000" in train("ignore_unfinished=true")[1]
    outcome, err = train(*overrides)
    assert "resuming after step 2" in err and outcome.record["data_total"]["run_count"] == 2


def test_released_records_count_once_and_outlive_their_directory(train, folders):
    settings = miniatures.settings("job=train", "task=text", "task.path=reviews.csv", f"model={folders.roberta}")
    record = json.loads(SAMPLE_RECORD.read_text())
    Path("results/local").mkdir(parents=True)
    records.write(Path("results/local/train-other-data.json"), record | {"model_dir": "models/other"})
    record["env"]["data"] = inputs.describe(settings)["data"]
    records.write(Path("results/local/train-same-data.json"), record)
    base = shutil.copytree(folders.roberta, Path("results/local") / record["model_dir"])
    write_released_manifest(base, folders.roberta, record["privacy"]["epsilon"])
    _, err = train(f"model=./{base}")
    assert "on the same data" in err and "by 1 run; the total with this run is ε = 8.999" in err
    assert "by 2 runs; the total with this run is ε = 9.999" in train("results_dir=elsewhere")[1]


def test_concurrent_runs_lose_no_entry_and_a_damaged_entry_is_infinite(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = miniatures.settings("job=train")
    runs = [RunBudget(f"run-{index}", "abc", 1.0, 1e-5) for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda run: DataHistory(settings, "abc").add_run(run), runs * 2))
    assert sorted(DataHistory(settings, "abc").list_runs()) == sorted(runs)
    next(tmp_path.rglob("*.json")).write_text("{}")
    assert sorted(run.epsilon for run in DataHistory(settings, "abc").list_runs()) == [1.0] * 15 + [math.inf]


def test_damaged_record_does_not_cause_a_second_run(train):
    outcome, _ = train()
    outcome.path.write_text('{"format": 1, "status": "ok"}')
    with pytest.raises(UsageError, match=r"not a valid record.*spends ε again"):
        train()
    assert "trained on before, by 1 run" in train("rerun=true")[1]


@pytest.mark.parametrize("content", [None, "{", '{"settings": {}, "model_name": "../.."}'])
def test_checkpoint_resumes_without_a_valid_run_file(train, content):
    with pytest.raises(Interrupted):
        train(interrupt_at=1)
    (run_file,) = Path("state").rglob("run.json")
    run_file.unlink() if content is None else run_file.write_text(content)
    with pytest.raises(UsageError, match=r"other settings, and its run\.json is missing or damaged"):
        train("seed=1")
    outcome, err = train()
    assert "resuming after step 1" in err and outcome.record["data_total"]["run_count"] == 1
    assert get_model_directory(outcome).parent.name == "models" and not list(Path("state").rglob("state.pt"))


def remove_new_checkpoint_fields():
    """Leaves the `progress` that version 0.1.0 stored."""
    (checkpoint,) = Path("state").rglob("state.pt")
    state = torch.load(checkpoint)
    torch.save(state | {"progress": {name: state["progress"][name] for name in ("curve", "seconds")}}, checkpoint)


def test_released_run_keeps_its_positional_holdout_over_two_resumptions(train, monkeypatch):
    overrides = "task.holdout=0.25", "batch_size=20", "steps=3", "checkpoint_every=1", "privacy.noise_multiplier=1"
    overrides += ("privacy.epsilon=null",)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(train_job, "needs_legacy_data", lambda checkpoint: True)
        train(*overrides, interrupt_at=1)
    remove_new_checkpoint_fields()
    with pytest.raises(Interrupted):
        train(*overrides, interrupt_at=2)
    outcome, err = train(*overrides)
    assert "resuming after step 2" in err and outcome.record["metrics"]["eval_examples"] == 10
    assert outcome.record["data_total"]["run_count"] == 1
    assert train(*overrides, "rerun=true")[0].record["metrics"]["eval_examples"] != 10  # by content, not by index


@pytest.mark.parametrize("released", [False, True])
def test_resumed_run_may_add_labels_and_columns(train, released):
    with pytest.raises(Interrupted):
        train(interrupt_at=1)
    if released:
        remove_new_checkpoint_fields()
    added = "task.columns=text", "task.label=label", "task.encoding=utf-8"
    for labels in ("[pos,neg]", "[neg,pos,unsure]"):
        with pytest.raises(UsageError, match=r"give task\.labels"):
            train(*added, f"task.labels={labels}")
    assert "resuming after step 1" in train(*added, "task.labels=[neg,pos]")[1]
    assert not list(Path("state").rglob("state.pt"))


def test_released_llama_checkpoint_directory_is_found(tmp_path):
    settings = miniatures.settings("job=train", "task=sst2", "model=llama", f"checkpoint_dir={tmp_path}")
    config = asdict(settings)
    released_config = deepcopy(config)
    del released_config["model"]["shape"]["rms_norm_eps"], released_config["model"]["shape"]["rope_parameters"]
    with claim_slot(settings, released_config) as released_slot:
        released_slot.state.touch()
    with claim_slot(settings, config) as slot:
        assert slot.state == released_slot.state
