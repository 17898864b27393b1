"""The program as users run it. Jobs run in processes of their own, as always."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers

import miniatures
from dpbench import records
from dpbench.cli.commands import options
from dpbench.measure.isolation import OutOfMemory, isolated
from dpbench.privacy.rounding import round_up


def stored(folder):
    return [json.loads(file.read_text()) for file in sorted((folder / "results/local").glob("*.json"))]


def test_a_speed_run_is_recorded_and_repeated_only_when_something_differs(dpbench, folders, tmp_path):
    shutil.copytree(folders.gpt2, tmp_path / "my [red]model, v1")
    arguments = ["model=./my [red]model, v1", "mech=bitfit", "seq_len=8", "steps=2"]
    code, out, _ = dpbench(*arguments)
    assert code == 0 and "not private" in out and "my [red]model, v1" in out
    (record,) = stored(tmp_path)
    assert {"format", "job", "status", "config", "env", "metrics", "privacy"} <= record.keys()
    metrics = record["metrics"]
    assert metrics["examples_per_s"] == pytest.approx(8 / metrics["step_s"])
    assert metrics["memory_ratio"] == metrics["peak_memory_bytes"] / metrics["nonprivate"]["peak_memory_bytes"]
    assert metrics["nonprivate"]["gradient_bytes"] == metrics["gradient_bytes"]

    assert "already run" in dpbench(*arguments)[1] and stored(tmp_path) == [record]
    assert "already run" not in dpbench(*arguments, "rerun=true")[1]
    assert len(stored(tmp_path)) == 1 and stored(tmp_path) != [record]
    with (tmp_path / "my [red]model, v1" / "config.json").open("a") as config:
        config.write("\n")
    assert "already run" not in dpbench(*arguments)[1] and len(stored(tmp_path)) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my [red]model, v1", "results"]


def test_a_sweep_records_its_failures_and_goes_on(dpbench, folders, tmp_path):
    sweep = ["-m", f"model={folders.gpt2},./absent", "steps=1", "memory_limit_gib=0.01,4", "tuning=bitfit+lora"]
    code, out, err = dpbench(*sweep)
    assert code == 1 and "Traceback" not in err and "oom" in out
    found = {(each["config"]["model"]["name"], each["config"]["memory_limit_gib"]): each for each in stored(tmp_path)}
    assert {key: each["status"] for key, each in found.items()} == {
        (str(folders.gpt2), 0.01): "oom",
        (str(folders.gpt2), 4): "ok",
        ("./absent", 0.01): "error",
        ("./absent", 4): "error",
    }
    assert "config.json" in found["./absent", 4]["error"]
    assert dpbench(*sweep)[1].count("already run") == 1


def test_the_largest_batch_fills_the_limit(dpbench, folders, tmp_path):
    arguments = [f"model={folders.gpt2}", "mech=bitfit", "seq_len=128", "steps=1"]
    dpbench(*arguments, "batch_size=1")
    limit = stored(tmp_path)[0]["metrics"]["peak_memory_bytes"] + 2**28
    assert dpbench(*arguments, "batch_size=max", f"memory_limit_gib={limit / 2**30}")[0] == 0
    (metrics,) = (each["metrics"] for each in stored(tmp_path) if each["config"]["batch_size"] == "max")
    assert metrics["batch_size"] > 20
    assert 0.85 * limit < max(each["peak_memory_bytes"] for each in (metrics, metrics["nonprivate"])) <= limit


def test_training_offline_learns(dpbench, tmp_path):
    code, out, _ = dpbench("job=train", "image_size=16", "privacy.epsilon=8")
    (record,) = stored(tmp_path)
    assert code == 0 and f"{record['metrics']['accuracy']:.4f}" in out
    assert record["metrics"]["accuracy"] > 0.5 > record["metrics"]["curve"][0]["accuracy"]
    assert 7.99 < record["privacy"]["epsilon"] <= 8 and record["privacy"]["accountant"] == "PLD"


def test_factorizations_are_recorded_and_tabulated(dpbench, tmp_path):
    code, out, _ = dpbench("-m", "job=factorize", "noise=gaussian,bsr", "steps=1000", "noise.bands=100")
    errors = {each["config"]["noise"]["kind"]: each["metrics"]["error"] for each in stored(tmp_path)}
    assert code == 0 and "12.1032" in out and errors == pytest.approx({"identity": 70.746, "bsr": 12.103}, abs=1e-3)


def test_correlated_noise_is_timed_and_trains_in_two_phases(dpbench, folders, tmp_path):
    assert dpbench(f"model={folders.gpt2}", "mech=lora", "noise=bisr", "noise.bands=5", "steps=1")[0] == 0
    two_phases = "job=train", "image_size=8", "tuning=two-phase", "noise=aof", "steps=6", "privacy.epsilon=3"
    assert dpbench(*two_phases)[0] == 0
    speed, train = stored(tmp_path)
    assert speed["metrics"]["noise_bytes"] == 4 * speed["metrics"]["gradient_bytes"]
    assert speed["metrics"]["independent_speed_ratio"] > 0 == speed["metrics"]["nonprivate"]["noise_bytes"]
    assert speed["metrics"]["noise_s"] > 0
    assert train["privacy"]["factorization"] == "aof" and 2.99 < train["privacy"]["epsilon"] <= 3


def failing_training(function, *args, **options):
    if function.endswith(":train"):
        raise OutOfMemory("planted")
    return isolated(function, *args, **options)


def test_reruns_give_another_model_lose_none_and_follow_the_data(dpbench, folders, tmp_path, monkeypatch):
    shutil.copytree(folders.data, tmp_path / "data")
    arguments = ["job=train", "task=sst2", f"model={folders.roberta}", "data_dir=data", "batch_size=8", "steps=1"]

    def bias():
        folder = tmp_path / "results/local" / stored(tmp_path)[0]["model_dir"]
        return transformers.AutoModelForMaskedLM.from_pretrained(folder).lm_head.dense.bias.tolist()

    dpbench(*arguments)
    first = bias()
    dpbench(*arguments, "rerun=true")
    second = bias()
    assert second != first and len(list(tmp_path.glob("results/local/models/*"))) == 1
    assert dpbench(*arguments, "rerun=true", "task.template='{0} {mask'")[0] == 2
    with monkeypatch.context() as patch:
        patch.setattr("dpbench.jobs.cell.isolated", failing_training)
        assert dpbench(*arguments, "rerun=true")[0] == 1
    next(tmp_path.glob("results/local/*-failed.json")).unlink()
    assert bias() == second
    shutil.copy(tmp_path / "data/sst2/validation.parquet", tmp_path / "data/sst2/train.parquet")
    dpbench(*arguments, "noise=none")
    dpbench(*arguments)
    assert sorted(str(each["privacy"]["epsilon"])[:3] for each in stored(tmp_path)) == ["7.9", "7.9", "inf"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("batchsize=4", "did you mean 'batch_size'"),
        ("+privacy.epsilom=4", "did you mean 'privacy.epsilon'"),
        ("epsilon=4", "did you mean 'privacy.epsilon'"),
        ("model=gpt2-larg", "did you mean 'gpt2-large'"),
        ("model=nobody/nothing", "check the name"),
        ("mech=BitFit", "did you mean 'bitfit'"),
        ("tuning=lora+bitfat", "did you mean 'bitfit'"),
        ("epsilom", "did you mean 'epsilon'"),
        ("optimizer=sgd", "optimizer.name"),
        ("train", "job=train"),
        ("--model gpt2", "model=VALUE"),
        ("--model=gpt2", "model=VALUE"),
        ("model.shape.n_layers=1", "did you mean 'n_layer'"),
        ("steps=many", "'many'"),
        ("steps=(", "steps"),
        ("steps=[1", "steps=[1; "),
        ("-m steps=1 --cfg job", "one of -m, --cfg"),
        ("--info", "--info all"),
        ("mech=full,lora", "add -m"),
        ("batch_size=0", "whole number"),
        ("seq_len=5000", "use 2 to 1024"),
        ("precision=fp16", "did you mean"),
        ("device=cuda:99", "device=cpu"),
        ("clipping=none", "add noise=none"),
        ("job=train privacy.epsilon=-1", "try 3"),
        ("job=train privacy.delta=2", "try 1e-5"),
        ("job=train batch_size=5000", "at most 1437"),
        ("job=train model=gpt2 model.pretrained=false model.source=null", "cannot read task=digits"),
        ("job=train mech=bisr noise.sampler=cyclic", "sampler=balls-in-bins"),
        ("job=train mech=bsr noise.separation=3", "for job=factorize"),
        ("job=train mech=bsr noise.bands=50", "lower bands"),
        ("mech=bsr engine=opacus", "no LMO or correlated noise"),
        ("job=factorize noise=aof steps=100000 noise.bands=100", "at most 41 bands"),
        ("job=factorize noise=bsr steps=100000000", "10,000,000"),
        ("job=factorize noise=bsr noise.momentum=1", "momentum must"),
        ("task=sst2", "fetch nyu-mll/glue"),
        ("task=sst2 data_dir=absent", "not a folder"),
        ("mech=lmo noise.released=0.5", "0.3, 0.7, 2, 3"),
        ("job=train noise.released=0.3", "add noise=lmo"),
        ("job=train mech=lmo noise.released=0.3 privacy.epsilon=0.3", "drop epsilon"),
        ("job=audit steps=100000", "1 to 512"),
        ("job=audit audit.confidence=99", "audit.confidence"),
        ("job=train task=text", "task.path"),
        ("job=train task=images model=convnet task.path=./absent", "there is no './absent'"),
        ("task=text task.path=a.csv", "privacy.statistics=true"),
        ("job=train checkpoint_dir=results/local/x", "inside results_dir"),
        ("job=train shard=true", "torchrun"),
        ("compare a b", "holds no records"),
        ("results_dir=/dev/null/x", "choose another"),
        ("epsilon examples=100 batch_size=10 steps=5 epsilon=0", "try 3"),
        ("epsilon examples=100 batch_size=10 steps=5 epsilom=1", "did you mean 'epsilon'"),
        ("epsilon examples=many", "whole number"),
    ],
)
def test_a_mistake_gets_one_line(dpbench, tmp_path, arguments, message):
    code, out, err = dpbench(*arguments.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1) and message in err
    assert not stored(tmp_path)


def test_a_mistyped_preset_of_the_user_s_gets_a_suggestion(dpbench, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/short.yaml").touch()
    code, _, err = dpbench(f"--config-dir={tmp_path}", "experiment=shrot")
    assert code == 2 and "did you mean 'short'" in err


def test_epsilon_and_list_need_no_torch():
    script = "import sys; from dpbench.cli import main; main(); assert not {'torch', 'hydra'} & set(sys.modules)"

    def output(arguments):
        return subprocess.check_output([sys.executable, "-c", script, *arguments.split()], text=True)

    assert "epsilon: 4.378\n" in output("epsilon examples=9 batch_size=9 steps=1 noise_multiplier=1 delta=1e-5")
    assert "gpt2-large" in output("list")


def test_presets_and_recipes():
    presets = {mech: miniatures.settings(f"mech={mech}") for mech in options("mech")}
    assert {mech: (*each.tuning.kinds, each.clipping.method, each.noise.kind) for mech, each in presets.items()} == {
        "nonprivate": ("full", "none", "none"),
        "full": ("full", "auto", "gaussian"),
        "persample": ("full", "materialize", "gaussian"),
        "ghost": ("full", "ghost", "gaussian"),
        **{mech: (mech, "auto", "gaussian") for mech in ("lora", "adapter", "compacter", "bitfit")},
        **{mech: ("full", "auto", mech) for mech in ("bsr", "aof", "toeplitz", "bisr", "blt", "lmo")},
    }
    run = miniatures.settings("job=train", "task=sst2", "mech=bitfit", "clipping=ghost")
    assert (run.model.name, run.batch_size, run.epochs, run.optimizer.lr) == ("roberta-base", 1000, 3, 5e-3)
    assert (run.clipping.method, run.clipping.function, run.privacy.max_norm) == ("ghost", "automatic", 0.1)


def test_a_printed_epsilon_is_rounded_up():
    assert [round_up(each) for each in (7.99901, 0.050001, 12345.1, 0, "inf")] == [
        "8.000",
        "0.05001",
        "12346",
        "0",
        "∞",
    ]


def test_a_failed_write_leaves_the_old_record(tmp_path):
    path = tmp_path / "record.json"
    records.write(path, {"status": "ok"})
    with pytest.raises(TypeError):
        records.write(path, {"status": "ok", "metrics": object()})
    assert records.finished(path) == {"status": "ok"} and list(tmp_path.iterdir()) == [path]
