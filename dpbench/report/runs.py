"""Records as one table, with a row for each run and the names that claims and figures know it by."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pandas import DataFrame

from dpbench.privacy.rounding import format_delta, round_bound
from dpbench.records import Record, digest, flatten
from dpbench.report.recipes import follows_a_paper

TUNINGS = {"full": " full", "bitfit": "-BiTFiT", "bitfit-add": "-BiTFiT-Add", "lora": "-LoRA"}
TUNINGS |= {"adapter": "-Adapter", "compacter": "-Compacter", "last-layer": " last layer"}
CLIPPINGS = {"materialize": "per-example", "ghost": "GhostClip", "bookkeeping": "book-keeping"}
NOISES = {"gaussian": "Gaussian", "identity": "Gaussian", "toeplitz": "Toeplitz", "none": "none"}
LAYERS = ("num_hidden_layers", "n_layer")
NAMES = "job hardware work series model task method noise engine batch precision setting finished metrics".split()  # noqa: SIM905
FLAGS = ("gpu", "recipe", "amplified", "pretrained", "head")
NUMBERS = """seed budget epsilon delta label multiplier bands step steps epochs examples length parameters
    batch_size accuracy bleu rouge_l cider perplexity eval_examples peak_memory_bytes peak_tensor_bytes weight_bytes
    activation_bytes gradient_bytes optimizer_bytes flops formula_flops step_s examples_per_s examples_per_s_min
    examples_per_s_max speed_ratio speed_ratio_min speed_ratio_max memory_ratio nonprivate.flops nonprivate.step_s
    nonprivate.formula_flops nonprivate.peak_tensor_bytes dpbench_lead dpbench_lead_min dpbench_lead_max sum_error
    setup_s audited_epsilon pretrained_parameters pretrained_biases""".split()  # noqa: SIM905
INCIDENTAL = ("seed", "mech", "device", "eval_every")
RUN = ["job", "hardware", "work", "method", "noise", "amplified", "budget", "engine"]
SCORED = [*RUN[1:7], "model", "task", "pretrained", "recipe", "head"]


def frame(rows: Iterable[dict[str, Any]]) -> DataFrame:
    runs = DataFrame(list(rows), columns=[*NAMES, *FLAGS, *NUMBERS])
    runs[NAMES] = runs[NAMES].astype(object).where(runs[NAMES].notna(), "")
    runs[list(FLAGS)] = runs[list(FLAGS)].eq(True)
    return runs.astype(dict.fromkeys(NUMBERS, float)).copy()  # which joins the columns' blocks


def tabulate(records: Iterable[Record]) -> DataFrame:
    """Where runs differ only in settings that have no name here, such as the rate, the latest setting stands.

    A run with a given key has no ε to be compared at, and is left out.
    """
    usable = (each for each in records if each["status"] == "ok" and not each["config"].get("privacy", {}).get("key"))
    runs = frame(map(_row, usable)).sort_values("finished", kind="stable")
    latest = runs.groupby(RUN, dropna=False)["setting"].transform("last")
    return runs[runs["setting"] == latest].drop_duplicates([*RUN, "seed"], keep="last")


def hardware_of(record: Record) -> str:
    hardware = record["env"].get("hardware")
    return hardware["gpu"] or f"{hardware['cores']} cores of {hardware['cpu']}" if hardware else "unknown"


def _row(record: Record) -> dict[str, Any]:
    config, privacy, job = record["config"], record["privacy"], record["job"]
    noise, epsilon = config.get("noise", {}), float(privacy["epsilon"] or math.nan)
    kind = noise.get("kind", "none")
    row = flatten(record["metrics"]) | {
        "job": job,
        "hardware": hardware_of(record),
        "gpu": bool(record["env"]["hardware"]["gpu"]),
        "finished": record["finished"],
        "metrics": record["metrics"],
        "setting": digest({name: value for name, value in config.items() if name not in INCIDENTAL}),
        "engine": config["engine"] + ", sorted" * config.get("peer_sorts", False),
        "noise": "released " * bool(noise.get("released")) + NOISES.get(kind, kind.upper()),
        "amplified": noise.get("sampler") != "fixed",
        "label": noise.get("released"),
        "epsilon": epsilon,
        "budget": round_bound(epsilon, 2, upper=True),
        "delta": privacy["delta"] or config.get("privacy", {}).get("delta"),
        "recipe": follows_a_paper(record),
        "multiplier": privacy.get("noise_multiplier"),
        "steps": privacy.get("steps", config["steps"]),
        "bands": privacy.get("bands", record["metrics"].get("bands") if job == "factorize" else None),
        "seed": config.get("seed"),
    }
    if "model" in config:
        return row | _model_run(record)
    method = {"factorize": noise.get("solver"), "audit": noise.get("reading")}.get(job)
    return row | {"work": digest(config), "method": method}


def _model_run(record: Record) -> dict[str, Any]:
    config, metrics, privacy = record["config"], record["metrics"], record["privacy"]
    model, task, batch = config["model"], config["task"]["name"], config["batch_size"]
    layers = next((model["shape"][key] for key in LAYERS if isinstance(model["shape"].get(key), int)), math.inf)
    cut = layers < 6 and not model["pretrained"]  # no built-in model has so few
    name = model["name"] + f" ({layers}-layer)" * cut
    row = {"model": name, "task": task, "batch": batch, "method": _method(config), "precision": config["precision"]}
    if record["job"] != "train":
        hardware = record["env"]["hardware"]
        length = metrics.get("seq_len") or metrics.get("image_size")
        series = f"{name}, batch {batch}, {config['precision']}" + f", {task}" * (task != "synthetic")
        series += f", {hardware['threads']} threads" * (
            not hardware["gpu"] and hardware["threads"] != hardware["cores"]
        )
        unit = "tokens" if metrics.get("seq_len") else "px"
        work = series + f", {length} {unit}" * (task == "synthetic")
        return row | {"work": work, "series": f"{series}; {unit}", "length": length}
    examples, steps = privacy["examples"], privacy["steps"]
    epochs = config["epochs"] or steps * (batch or math.nan) / examples
    scratch = not model["pretrained"] and model["library"] != "dpbench"
    size = f" at {config['image_size']} px" * bool(config["image_size"])
    run = f"{task}{size}, {examples:,} examples, {steps} steps" + f" of {batch}" * bool(batch)
    run += f", δ = {format_delta(privacy['delta'])}"
    return row | {
        "work": f"{name}{' from scratch' * scratch}, {run}",
        "series": run,
        "examples": examples,
        "epochs": epochs,
        "pretrained": model["pretrained"],
        "head": config["task"]["head"],
    }


def _method(config: dict[str, Any]) -> str:
    tuning, clipping = config["tuning"], config["clipping"]["method"]
    name = "".join(TUNINGS.get(kind, f"-{kind}") for kind in tuning["kinds"]) + " after full" * bool(
        tuning["full_share"]
    )
    if len(tuning["biases"]) < 4 or tuning.get("random_control"):
        name += f" ({'random, as many as ' * tuning.get('random_control', False)}{'+'.join(tuning['biases'])})"
    if clipping == "none":
        return f"non-private {name[1:]}"
    return f"DP{name}" if clipping == "auto" else CLIPPINGS.get(clipping, clipping) + name * (name != " full")


def where(runs: DataFrame, **wanted: Any) -> DataFrame:
    """A list or a tuple allows any of its values."""
    for name, value in wanted.items():
        runs = runs[runs[name].isin(value if isinstance(value, list | tuple) else [value])]
    return runs


def timed(runs: DataFrame) -> DataFrame:
    return where(runs, job="speed", engine="dpbench", noise="Gaussian")


def scores(runs: DataFrame, metric: str = "accuracy", also: Sequence[str] = ()) -> DataFrame:
    """Means over seeds, in %. The standard error joins that of the seeds with, for accuracy, that of the test rows."""
    runs = where(runs, job="train").dropna(subset=metric)
    runs = runs.assign(score=100 * runs[metric], seen=runs["examples"] * runs["epochs"])
    firsts = {
        name: (name, "first") for name in ("seen", "steps", "eval_examples", "parameters", "series", "multiplier")
    }
    table = runs.groupby([*SCORED, *also], dropna=False, as_index=False).agg(
        score=("score", "mean"), seeds=("score", "sem"), runs=("score", "size"), **firsts
    )
    sampling = table["score"] * (100 - table["score"]) / table["eval_examples"] * (metric == "accuracy")
    return table.assign(error=np.sqrt(sampling + table["seeds"].fillna(0) ** 2))


def curves(runs: DataFrame) -> DataFrame:
    """The runs again, with a row for each evaluation."""
    rows = [run | point for run in runs.to_dict("records") for point in run["metrics"].get("curve", [])]
    return scores(frame(rows), also=["step"])


def analysis(runs: DataFrame, job: str, name: str) -> DataFrame:
    """The rows of one analysis, from the largest run of `job`, with that run's `delta`."""
    chosen = where(runs, job=job).sort_values(["recipe", "steps"], kind="stable")
    if chosen.empty:
        return DataFrame()
    return DataFrame(chosen["metrics"].iloc[-1][name]).assign(delta=chosen["delta"].iloc[-1])


def privacy_of(budget: float) -> str:
    return f"ε = {budget:.15g}" if math.isfinite(budget) else "not private"


def exponent(x: Any, y: Any) -> float:
    """Of the power law that fits the positive `y` best."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    return float(np.polyfit(np.log(x[y > 0]), np.log(y[y > 0]), 1)[0]) if len(set(x[y > 0])) > 1 else math.nan
