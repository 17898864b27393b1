"""The fields of records and manifests that dpbench reads, and their types. Other fields are allowed.

A schema is a `Field`, a list of one schema (for every element), or a dict of schemas whose optional keys end in "?".
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

NON_FINITE = ("inf", "-inf", "nan")  # as `records.write` stores them


class Field(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def find_violation(value: Any, schema: Any, location: str = "") -> str | None:
    """Describes the first part of `value` that does not match `schema`, without quoting any value."""
    name = f"'{location}'" if location else "the top level"
    if isinstance(schema, Field):
        return None if schema.accepts(value) else f"{name} is not {schema.description}"
    if isinstance(schema, list):
        if not isinstance(value, list):
            return f"{name} is not a list"
        violations = (find_violation(element, schema[0], f"{location}[{index}]") for index, element in enumerate(value))
        return next(filter(None, violations), None)
    if not isinstance(value, dict):
        return f"{name} is not an object"
    for schema_key, child_schema in schema.items():
        key = schema_key.removesuffix("?")
        child_location = f"{location}.{key}" if location else key
        if key in value:
            if violation := find_violation(value[key], child_schema, child_location):
                return violation
        elif key == schema_key:
            return f"'{child_location}' is missing"
    return None


def find_record_violation(record: Any) -> str | None:
    if violation := find_violation(record, ENVELOPE):
        return violation
    job = record["job"]
    if record["status"] != "ok":  # its settings were not resolved, and may be the cause of the failure
        env_schema = ENV if record.get("env") else {}
        return find_violation(record, {"config": CONFIGS[job], "env": env_schema, "error?": STRING})
    schema = {"config": CONFIGS[job], "env": ENV, "metrics": SHARED_METRICS | METRICS[job]}
    if violation := find_violation(record, schema | JOB_FIELDS.get(job, {})):
        return violation
    metrics = record["metrics"]
    return _find_group_violation(metrics, "metrics") or (
        _find_group_violation(metrics["nonprivate"], "metrics.nonprivate") if "nonprivate" in metrics else None
    )


def _find_group_violation(metrics: dict[str, Any], location: str) -> str | None:
    required = [name for group in METRIC_GROUPS if metrics.keys() & set(group) for name in group]
    return find_violation(metrics, dict.fromkeys(required, NUMBER), location)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def allow_null(field: Field) -> Field:
    return Field(f"{field.description} or null", lambda value: value is None or field.accepts(value))


def allow_values(*choices: str) -> Field:
    return Field(f"one of {', '.join(choices)}", lambda value: value in choices)


def assign_field(field: Any, keys: str) -> dict[str, Any]:
    """A schema in which each of the space-separated `keys` has the type `field`."""
    return dict.fromkeys(keys.split(), field)


STRING = Field("a string", lambda value: isinstance(value, str))
BOOLEAN = Field("a boolean", lambda value: isinstance(value, bool))
INTEGER = Field("an integer", lambda value: type(value) is int)
NUMBER = Field("a number", is_number)
POSITIVE = Field("a positive number", lambda value: is_number(value) and value > 0)
EXTENDED_NUMBER = Field("a number", lambda value: is_number(value) or value in NON_FINITE)
EPSILON = Field('a non-negative number or "inf"', lambda value: value == "inf" or (is_number(value) and value >= 0))
DELTA = Field("a number in [0, 1]", lambda value: is_number(value) and 0 <= value <= 1)
FRACTION = DELTA
SAMPLES = Field(
    "a list of numbers", lambda value: isinstance(value, list) and bool(value) and all(map(is_number, value))
)
ANYTHING = Field("present", lambda value: True)

GUARANTEE = {"epsilon": EPSILON, "delta": DELTA}
RUN = {"id": STRING, "data": allow_null(STRING)}
PRIVACY = GUARANTEE | {"this_run?": GUARANTEE, "earlier_runs?": [RUN | GUARANTEE]}
PLANNED_PRIVACY = PRIVACY | {"sampler": STRING, "paper_label?": NUMBER}
PLANNED_PRIVACY |= assign_field(POSITIVE, "steps examples") | assign_field(NUMBER, "noise_multiplier bands? buffers?")

HARDWARE = {"cpu": STRING, "gpu": allow_null(STRING), "cores": allow_null(INTEGER), "threads": INTEGER}
ENV = {"hardware": HARDWARE, "code": STRING, "data?": {"train?": STRING}}

NOISE = {"kind": STRING, "sampler?": allow_null(STRING), "released?": allow_null(EXTENDED_NUMBER)}
NOISE |= assign_field(STRING, "solver? reading?")
BUDGET = {"delta": allow_null(EXTENDED_NUMBER), "key?": allow_null(STRING)}
BASE_CONFIG = {"job": STRING, "engine": STRING, "steps": allow_null(INTEGER)}
MODEL_CONFIG = BASE_CONFIG | {
    **assign_field(STRING, "mech precision"),
    **assign_field(allow_null(EXTENDED_NUMBER), "seq_len image_size epochs seed"),
    "batch_size": ANYTHING,
    "peer_sorts?": BOOLEAN,
    "model": {
        **assign_field(STRING, "name library"),
        "pretrained": allow_null(BOOLEAN),
        "shape": {},
    },
    "task": {
        "name": STRING,
        "path?": allow_null(STRING),
        "head": allow_null(BOOLEAN),
        "eval_examples": allow_null(INTEGER),
    },
    "tuning": {"kinds": [STRING], "biases": [STRING], "full_share": EXTENDED_NUMBER, "random_control?": BOOLEAN},
    "clipping": {"method": STRING},
    "noise": NOISE,
    "privacy": BUDGET,
}
CONFIGS = {
    **assign_field(MODEL_CONFIG, "speed train count"),
    "factorize": BASE_CONFIG | {"noise": NOISE},
    "bsr": BASE_CONFIG,
    "lmo": BASE_CONFIG | {"batch_size": ANYTHING, "privacy": BUDGET, "task": {"train_examples": allow_null(INTEGER)}},
    "audit": BASE_CONFIG | {"noise": NOISE, "privacy": BUDGET},
}
ENVELOPE = {
    "job": allow_values(*CONFIGS),
    "status": allow_values("ok", "oom", "error"),
    "finished": STRING,
    "metrics": {},
    "privacy": {"epsilon": allow_null(EPSILON), "delta": allow_null(DELTA), "noise_multiplier?": NUMBER},
}
JOB_FIELDS = {
    "train": {
        "privacy": PLANNED_PRIVACY,
        "run?": RUN,
        "data_total?": GUARANTEE | {"run_count": INTEGER},
        **assign_field(STRING, "model_dir model_loader"),
    },
    "audit": {"privacy": PLANNED_PRIVACY},
    "lmo": {"config": CONFIGS["lmo"] | {"privacy": BUDGET | {"delta": DELTA}}},
}

SCORES = {"accuracy?": FRACTION} | assign_field(EXTENDED_NUMBER, "bleu? rouge_l? cider? perplexity? eval_loss?")
TIMING = {
    **assign_field(POSITIVE, "examples_per_s examples_per_s_min examples_per_s_max step_s"),
    **assign_field(allow_null(NUMBER), "peak_memory_bytes nvml_memory_bytes step_energy_j?"),
    "step_samples_s": SAMPLES,
}
SHARED_METRICS = SCORES | {
    **assign_field(allow_null(NUMBER), "peak_memory_bytes? nvml_memory_bytes? step_energy_j? gap?"),
    **assign_field(NUMBER, "step_s? examples_per_s? memory_ratio? independent_speed_ratio? peak_share?"),
    "sum_error?": EXTENDED_NUMBER,
    "nonprivate?": TIMING,
}
# A record has all the metrics of a group, or none of them.
METRIC_GROUPS = [
    ["speed_ratio", "speed_ratio_min", "speed_ratio_max"],
    ["dpbench_lead", "dpbench_lead_min", "dpbench_lead_max"],
    [
        *("flops", "formula_flops", "peak_tensor_bytes", "weight_bytes"),
        *("activation_bytes", "gradient_bytes", "optimizer_bytes", "noise_bytes"),
    ],
]
ERROR_ROW = {"kind": STRING} | assign_field(NUMBER, "steps error lower_bound")
METRICS = {
    "speed": TIMING
    | assign_field(POSITIVE, "parameters batch_size")
    | assign_field(allow_null(NUMBER), "seq_len image_size tokens_per_step"),
    "train": {"parameters": POSITIVE, "eval_examples": INTEGER, "curve": [SCORES | {"step": INTEGER}]},
    "count": assign_field(NUMBER, "parameters trainable_parameters pretrained_parameters pretrained_biases"),
    "factorize": assign_field(NUMBER, "bands separation participations sensitivity error lower_bound setup_s")
    | {"sensitivity_is_exact": BOOLEAN, "setup_samples_s": SAMPLES},
    "audit": assign_field(NUMBER, "audited_epsilon confidence trials")
    | {"gaussian_curve_epsilon": allow_null(EXTENDED_NUMBER), "exceeds_reported": BOOLEAN}
    | {"largest_contribution?": allow_null(EPSILON)},
    "bsr": {
        "root": [assign_field(NUMBER, "decay momentum steps residual setup_s")],
        "sensitivities": [assign_field(NUMBER, "decay momentum bands separation patterns formula brute_force")],
        "notebook": [{"kind": STRING, "sensitivity": NUMBER}],
        "errors": [ERROR_ROW | assign_field(NUMBER, "separation decay momentum")],
        "growth": [ERROR_ROW | {"decay": NUMBER}],
        "bands": [ERROR_ROW | assign_field(NUMBER, "separation bands")],
        "sixteen_bands": [ERROR_ROW | {"bands": NUMBER}],
        "amplified": [assign_field(NUMBER, "epsilon steps bands error")],
        "schedules": [ERROR_ROW | {"separation": NUMBER, "schedule": STRING}],
    },
    "lmo": {
        "released": [
            {"label": NUMBER, "reading": STRING}
            | assign_field(EPSILON, "limit_epsilon bound_epsilon scalar_epsilon scalar_run_epsilon")
        ],
        "reduction": [{"set": STRING} | assign_field(NUMBER, "label as_published whole_run")],
        "search": [{"target": NUMBER, "method": STRING}],
        "least_noise": [assign_field(NUMBER, "target scalar_lmo_std scalar_gaussian_std run_lmo_std run_gaussian_std")],
        "ablation": [{"parts": STRING, "mean_absolute": EXTENDED_NUMBER} | assign_field(NUMBER, "label usefulness")],
        "coverage": [{"noise": STRING} | assign_field(NUMBER, "kl l2 earth_movers")],
    },
}

MANIFEST = {
    "format": INTEGER,
    "loader": allow_values("transformers", "peft", "dpbench"),
    "model": {
        **assign_field(STRING, "name library"),
        **assign_field(allow_null(STRING), "source batch_norm"),
        "shape": {},
    },
    "head": {"kind": STRING} | assign_field(allow_null(INTEGER), "classes image_size pad_token_id"),
    "new_layers": [STRING],
    "tuning": {
        **assign_field([STRING], "kinds biases"),
        "rank": INTEGER,
        "targets": allow_null(STRING),
        "full_share": NUMBER,
    },
    "privacy": PRIVACY,
    "run?": RUN,
}
