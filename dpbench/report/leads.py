"""dpbench against its peers: one Markdown row for each piece of work that both have run."""

import math
from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from dpbench.records import Record, digest
from dpbench.report.tables import spread

PEERS = ("opacus", "opacus-ghost", "fastdp")
EXACT = 1e-3  # a peer's sum that is further than this from the loop's is marked
HEADER = (
    "Work",
    "M parameters",
    "Tuning",
    "Examples/s",
    "Of peak",
    "Speed, memory ÷ non-private",
    "torch",
    *PEERS,
    "GiB: ours, leanest peer",
)


def leads(records: Iterable[Record]) -> str:
    """Records from different hardware or code never share a table."""
    setups: dict[str, dict[str, list[Record]]] = {}
    for record in sorted((each for each in records if each["job"] == "speed" and each["env"]), key=_order):
        hardware = record["env"]["hardware"]
        setup = f"{hardware['gpu'] or hardware['cpu']}, {hardware['threads']} threads, code {record['env']['code']}"
        setups.setdefault(setup, {}).setdefault(_work(record), []).append(record)
    return "\n\n".join(f"{setup}\n\n{_table(list(cells.values()))}" for setup, cells in setups.items())


def _order(record: Record) -> tuple[Any, ...]:
    config = record["config"]
    return config["task"]["name"] != "synthetic", config["precision"] == "bf16", _label(record), config["mech"]


def _work(record: Record) -> str:
    config = record["config"] | dict.fromkeys(("engine", "peer_sorts", "steps"))
    if record["config"]["engine"] == "torch":  # it stands beside the private run of the same parameters
        config |= {"clipping": config["clipping"] | {"method": "auto"}, "noise": config["noise"] | {"kind": "gaussian"}}
    return digest(config | {"clipping": config["clipping"] | {"function": None}})


def _label(record: Record) -> str:
    config = record["config"]
    size = config["seq_len"] or (config["image_size"] and f"{config['image_size']} px")
    real = config["task"]["name"] != "synthetic"
    shape = (
        f"{config['task']['name']} × {config['batch_size']}"
        if real
        else f"{config['batch_size']} × {size or 'default'}"
    )
    return f"{config['model']['name']}, {shape}, {config['precision']}"


def _table(cells: list[list[Record]]) -> str:
    rows: list[tuple[str, ...]] = [HEADER, ("---",) * len(HEADER)]
    least: dict[str, list[float]] = {}
    for cell in cells:
        own = next((each for each in cell if each["config"]["engine"] == "dpbench" and each["status"] == "ok"), None)
        if own is None or "speed_ratio" not in own["metrics"]:
            continue
        metrics, config = own["metrics"], own["config"]
        tuning = "+".join(config["tuning"]["kinds"])
        for sorts in sorted({_sorts_batches(each) for each in cell}):
            peers = {each["config"]["engine"]: each for each in cell if _sorts_batches(each) == sorts}
            ran = [peers[name]["metrics"] for name in PEERS if name in peers and peers[name]["status"] == "ok"]
            peaks = [metrics["peak_memory_bytes"], min((each["peak_memory_bytes"] or 0 for each in ran), default=None)]
            rows.append(
                (
                    _label(own) + ", peers sort" * sorts,
                    f"{metrics['parameters'] / 1e6:.3g}",
                    tuning,
                    f"{metrics['examples_per_s']:.3g}",
                    f"{metrics['peak_share']:.0%}" if "peak_share" in metrics else "",
                    f"{spread(metrics, 'speed_ratio')}, {metrics.get('memory_ratio', math.nan):.2f}×",
                    *(_lead(peers.get(name)) for name in ("torch", *PEERS)),
                    ", ".join(f"{peak / 2**30:.2f}" for peak in peaks if peak),
                )
            )
            if ran:
                data = "identical tensors" if config["task"]["name"] == "synthetic" else "real batches"
                group = f"{data}{', peers sort' * sorts}, {config['precision']}, {tuning}"
                if config["model"]["library"] != "transformers":
                    group = f"convolutional networks, {config['precision']}"
                least.setdefault(group, []).append(min(each["dpbench_lead"] for each in ran))
    means = [f"- {group}: {geometric_mean(each):.2f}× ({len(each)} rows)" for group, each in least.items()]
    table = "\n".join("| " + " | ".join(text.replace("|", "\\|") for text in row) + " |" for row in rows)
    return table + ("\n\nLead over the fastest peer, as geometric means:\n\n" + "\n".join(means) if means else "")


def _sorts_batches(record: Record) -> bool:
    return record["config"].get("peer_sorts", False)


def _lead(record: Record | None) -> str:
    if record is None or record["status"] != "ok":
        return "" if record is None else {"oom": "out of memory", "error": "fails"}[record["status"]]
    error = float(record["metrics"]["sum_error"])
    return spread(record["metrics"], "dpbench_lead") + ("" if error <= EXACT else f", sum off by {error:.1%}")
