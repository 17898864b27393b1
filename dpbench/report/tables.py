"""What a run or a sweep prints."""

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from dpbench.privacy.rounding import format_delta, round_down, round_up
from dpbench.records import Record, flatten

SCORES = ("accuracy", "eval_loss", "perplexity", "bleu", "rouge_l", "cider")
SPLIT = {
    "weights": "weight",
    "activations": "activation",
    "gradients": "gradient",
    "optimiser": "optimizer",
    "noise": "noise",
}
LMO_ANALYSES = {
    "released": "The released sets: in high dimension, ε of the run lies between the limit and the bound",
    "reduction": "The share by which the mean absolute noise is below that of Gaussian noise",
    "search": "The paper's search, by its formula for one number released once",
    "least_noise": "The least noise at the same true ε",
    "ablation": "The trained sets with parts left out, at the same ε for one number",
    "coverage": "Distances from other noises to the nearest member",
}
BSR_ANALYSES = {
    "root": "How far the root's square is from the workload",
    "sensitivities": "The sensitivity's formula, and the worst of all patterns",
    "notebook": "The sensitivities of the authors' notebook",
    "errors": "Error against steps",
    "growth": "Error of one participation, in long runs",
    "bands": "Error of one participation against bands",
    "sixteen_bands": "Error with 16 bands",
    "amplified": "BSR's error with the noise multiplier, under cyclic Poisson sampling",
    "schedules": "Error under a learning-rate schedule",
}
AMPLIFIED_DELTA = 1e-5  # of the analysis "amplified" of job=bsr
ANALYSES = {"lmo": LMO_ANALYSES, "bsr": BSR_ANALYSES}

Row = dict[str, str]


def spread(metrics: dict[str, Any], ratio: str) -> str:
    return f"{metrics[ratio]:.2f}× ({metrics[f'{ratio}_min']:.2f}–{metrics[f'{ratio}_max']:.2f})"


def tables(records: list[Record]) -> list[Table]:
    """One row for each record, labelled by the settings that differ between them."""
    made = []
    for job in dict.fromkeys(record["job"] for record in records):
        chosen = [record for record in records if record["job"] == job]
        labelled = list(zip(labels(chosen), chosen))
        if job == "factorize":
            made.append(_table("Factorizations", [label | _factorization(record) for label, record in labelled]))
            continue
        if job == "audit":
            made.append(_table("Lower bounds on ε", [label | _audit(record) for label, record in labelled]))
            continue
        if job == "count":
            made.append(_table("Parameters", [label | _counts(record) for label, record in labelled]))
            continue
        if job in ANALYSES:
            made += [table for record in chosen if record["status"] == "ok" for table in _analyses(record)]
            continue
        if job == "train":
            made.append(_table(_title(chosen), [label | _training(record) for label, record in labelled]))
            continue
        if len(chosen) == 1 and (plain := chosen[0]["metrics"].get("nonprivate")):
            labelled.append(({"mech": "not private"}, {"status": "ok", "metrics": plain}))
        made.append(_table(_title(chosen), [label | _speed(record) for label, record in labelled]))
        costs = [label | _costs(record["metrics"]) for label, record in labelled if "flops" in record["metrics"]]
        made += [_table("Tensors at the peak in MiB, and GFLOP a step", costs)] if costs else []
    return made


def labels(records: list[Record]) -> list[Row]:
    """The mechanism, and as few further settings as tell the records apart."""
    configs = [flatten(record["config"]) for record in records]
    first = [
        "mech",
        "engine",
        "model.name",
        "task.name",
        "tuning.kinds",
        "noise.kind",
        "seq_len",
        "image_size",
        "batch_size",
        "precision",
    ]
    keys = ["mech"] if "mech" in configs[0] else ["noise.kind", "steps"]

    def distinct(keys: list[str]) -> int:
        return len({str([config.get(key) for key in keys]) for config in configs})

    distinct_count = distinct(keys)
    for key in [*first, *configs[0]]:
        if (count := distinct([*keys, key])) > distinct_count:
            keys, distinct_count = [*keys, key], count
    return [
        {key.removesuffix(".name").removesuffix(".kind"): _words(config.get(key)) for key in keys} for config in configs
    ]


def _words(value: Any) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def _title(records: list[Record]) -> str:
    def facts(record: Record) -> list[str]:
        config, metrics, hardware = record["config"], record["metrics"], record["env"].get("hardware", {})
        return [
            config["model"]["name"],
            config["task"]["name"],
            f"tuning {_words(config['tuning']['kinds'])}",
            f"batch {size}" if (size := metrics.get("batch_size", config["batch_size"])) else "",
            f"{tokens / metrics['batch_size']:.4g} tokens" if (tokens := metrics.get("tokens_per_step")) else "",
            f"{metrics['image_size']} px" if metrics.get("image_size") else "",
            config["precision"],
            hardware.get("gpu") or (f"{hardware['threads']} CPU threads" if hardware else ""),
        ]

    shown = [record for record in records if record["status"] == "ok"] or records
    return ", ".join(each[0] for each in zip(*map(facts, shown)) if each[0] and len(set(each)) == 1)


def _gib(size: int | None) -> str:
    return "?" if size is None else f"{size / 2**30:.2f}"


def _speed(record: Record) -> Row:
    if record["status"] != "ok":
        return {"examples/s": record["status"]}
    metrics = record["metrics"]
    row = {"found": str(metrics["batch_size"])} if record.get("config", {}).get("batch_size") == "max" else {}
    row["examples/s"] = "{examples_per_s:.4g} ({examples_per_s_min:.3g}–{examples_per_s_max:.3g})".format(**metrics)
    row["peak GiB"] = _gib(metrics["peak_memory_bytes"])
    if metrics["nvml_memory_bytes"]:
        row["NVML GiB"] = _gib(metrics["nvml_memory_bytes"])
    if metrics.get("step_energy_j"):
        row["J/step"] = f"{metrics['step_energy_j']:.1f}"
    ratios = {"speed ÷\nnon-private": "speed_ratio", "memory ÷\nnon-private": "memory_ratio"}
    ratios["speed ÷\nindependent noise"] = "independent_speed_ratio"
    if "sum_error" in metrics:
        row |= {
            "dpbench's\nlead": spread(metrics, "dpbench_lead"),
            "error against\nthe loop": f"{metrics['sum_error']:.0e}",
        }
    return row | {title: f"{metrics[name]:.2f}×" for title, name in ratios.items() if name in metrics}


def _costs(metrics: dict[str, Any]) -> Row:
    row = {title: f"{metrics[f'{name}_bytes'] / 2**20:.1f}" for title, name in SPLIT.items()}
    return row | {"counted": f"{metrics['flops'] / 1e9:.1f}", "formula": f"{metrics['formula_flops'] / 1e9:.1f}"}


def _training(record: Record) -> Row:
    if record["status"] != "ok":
        return {"ε": record["status"]}
    metrics, privacy = record["metrics"], record["privacy"]
    row = {"ε": round_up(privacy["epsilon"]), "δ": format_delta(privacy["delta"]), "steps": str(privacy["steps"])}
    if earlier_runs := privacy.get("earlier_runs"):
        row["earlier runs\nin ε and δ"] = str(len(earlier_runs))
    if "factorization" in privacy:
        row |= {"sampler": privacy["sampler"], "buffers": str(privacy.get("buffers", ""))}
    row |= _label(privacy)
    row |= {name: f"{float(metrics[name]):.4f}" for name in SCORES if name in metrics}
    return row | ({"examples/s": f"{metrics['examples_per_s']:.4g}"} if "examples_per_s" in metrics else {})


def _label(privacy: dict[str, Any]) -> Row:
    return {"paper's label,\nno guarantee": f"{privacy['paper_label']:g}"} if "paper_label" in privacy else {}


def _audit(record: Record) -> Row:
    if record["status"] != "ok":
        return {"reported ε": record["status"]}
    metrics, privacy = record["metrics"], record["privacy"]
    row = {
        "reported ε": round_up(privacy["epsilon"]),
        "δ": format_delta(privacy["delta"]),
        "sampler": privacy["sampler"],
    }
    row |= {"audited": round_down(metrics["audited_epsilon"])} | _label(privacy)
    if metrics["gaussian_curve_epsilon"] is not None:
        row["assuming a\nGaussian curve"] = round_down(metrics["gaussian_curve_epsilon"])
    if (contribution := metrics.get("largest_contribution")) is not None:
        row["largest contribution\n÷ clipping norm"] = round_up(contribution)
    verdict = "EXCEEDS the reported ε" if metrics["exceeds_reported"] else "within"
    return row | {"confidence": f"{metrics['confidence']:g}", "trials": f"{metrics['trials']:,}", "verdict": verdict}


def _counts(record: Record) -> Row:
    return {name.replace("_", "\n"): _format_count(count) for name, count in record["metrics"].items()}


def _format_count(count: Any) -> str:
    return f"{count:,}" if isinstance(count, int) else str(count)


def _analyses(record: Record) -> list[Table]:
    delta = record["config"]["privacy"]["delta"] if record["job"] == "lmo" else AMPLIFIED_DELTA

    def format_row(row: dict[str, Any]) -> Row:
        cells = {name.replace("_", "\n"): _format_analysis_value(name, value) for name, value in row.items()}
        has_epsilon = any(name in ("epsilon", "target") or name.endswith("_epsilon") for name in row)
        return cells | ({"δ": format_delta(delta)} if has_epsilon else {})

    return [
        _table(title, list(map(format_row, record["metrics"][name]))) for name, title in ANALYSES[record["job"]].items()
    ]


def _format_analysis_value(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if name == "limit_epsilon":  # the lower end of the range of ε
        return round_down(value)
    # `at_scalar_epsilon` is a noise reduction, not an ε.
    is_epsilon = name in ("epsilon", "target") or (name.endswith("_epsilon") and name != "at_scalar_epsilon")
    return round_up(value) if is_epsilon else f"{value:.4g}"


def _factorization(record: Record) -> Row:
    if record["status"] != "ok":
        return {"error": record["status"]}
    metrics = record["metrics"]
    row = {name: str(metrics[name]) for name in ("bands", "separation", "participations")}
    row["sensitivity"] = "≤ " * (not metrics["sensitivity_is_exact"]) + f"{metrics['sensitivity']:.7g}"
    row |= {"error": f"{metrics['error']:.6g}", "lower bound": f"{metrics['lower_bound']:.4g}"}
    row["seconds"] = f"{metrics['setup_s']:.3g}"
    if metrics.get("gap") is not None:
        row["estimated gap"] = f"{metrics['gap']:.0e}"
    return row | ({"dpbench's lead": spread(metrics, "dpbench_lead")} if "dpbench_lead" in metrics else {})


def _table(title: str, rows: list[Row]) -> Table:
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for name in columns:
        table.add_column(Text(name), justify="left" if name == "mech" else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(name, "")) for name in columns))
    return table
