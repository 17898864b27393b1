"""Malformed records and manifests get a one-line error that names the file, and never a traceback."""

import json
from copy import deepcopy
from pathlib import Path

import pytest

import dpbench as library
import miniatures
from dpbench import records
from dpbench.jobs import cell
from dpbench.report.building import Report
from dpbench.report.compare import compare
from dpbench.report.leads import leads
from dpbench.report.tables import tables
from dpbench.schemas import find_record_violation

SAMPLES = Path(__file__).with_name("samples") / "records-1"
DELETED = object()


def list_key_paths(value, prefix=()):
    """Of every field, and of the first element of each list."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield (*prefix, key)
        yield from list_key_paths(child, (*prefix, key))


def replace_field(record, key_path, replacement):
    parent = changed = json.loads(json.dumps(record))
    for key in key_path[:-1]:
        parent = parent[key]
    if replacement is DELETED:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = replacement
    return changed


@pytest.mark.parametrize("command", ["report {0}", "leads {0}", "compare {0} {0}"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format": 1}', "'job' is missing"),
        (b'{"format": 1, "job": []}', "'job' is not one of"),
        (b"[1]", "not a record of format 1"),
        (b'{"format": 1, "jo', "not JSON"),
        (b"\xff\xfe", "not JSON"),
        (None, "Is a directory"),
    ],
)
def test_malformed_record_is_refused_in_one_line(dpbench, tmp_path, command, content, cause):
    path = tmp_path / "damaged.json"
    path.mkdir() if content is None else path.write_bytes(content)
    code, out, err = dpbench(*command.format(tmp_path).split())
    assert (code, out, err.count("\n")) == (2, "", 1) and str(path) in err and cause in err


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.name.partition("-")[0])
def test_record_with_a_damaged_field_is_refused_or_readable(path):
    record = records.read(path)
    record["metrics"] = {
        name: value[:2] if isinstance(value, list) else value for name, value in record["metrics"].items()
    }
    refused_count = 0
    for key_path in list_key_paths(record):
        for replacement in (DELETED, None, "text"):
            damaged = replace_field(record, key_path, replacement)
            if find_record_violation(damaged):
                refused_count += 1
                continue
            assert tables([damaged]) and compare([record], [damaged]).markdown and compare([damaged], [record]).markdown
            assert bool(leads([damaged])) == (record["job"] == "speed")
    assert refused_count > 30


def test_audits_of_different_models_have_different_records(tmp_path):
    overrides = ["model=gpt2-tiny", "model=llama", "precision=bf16", "mech=full tuning=lora"]
    configs = [cell._config(miniatures.settings("job=audit", *override.split())) for override in overrides]
    assert len({records.path_for(tmp_path, config, {}) for config in configs}) == len(overrides)


def test_non_private_speed_record_is_valid():
    record = records.read(next(SAMPLES.glob("speed-*")))
    for name in ("nonprivate", "memory_ratio", "speed_ratio", "speed_ratio_min", "speed_ratio_max"):
        del record["metrics"][name]
    assert find_record_violation(record) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 1}', "'loader' is missing"),
        ("{", "not JSON"),
        ("[]", "not an object"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_malformed_manifest_is_refused(tmp_path, content, cause):
    (tmp_path / "dpbench.json").write_text(content)
    with pytest.raises(library.UsageError, match=rf"dpbench\.json.*{cause}"):
        library.load(tmp_path)


def test_failures_are_listed_without_pairwise_comparison(tmp_path):
    comparison_count = 0

    class CountingConfig(dict):
        def __eq__(self, other):
            nonlocal comparison_count
            comparison_count += 1
            return super().__eq__(other)

    template = records.read(next(SAMPLES.glob("factorize-*")))
    runs = [deepcopy(template) for _ in range(200)]
    for index, run in enumerate(runs):
        run["config"] = CountingConfig(run["config"], steps=index + 1)
    runs.append(runs[0] | {"status": "error", "error": "superseded by a success"})
    runs.append(template | {"status": "error", "error": "never succeeded"})
    report = Report(tmp_path, tmp_path, runs)
    report.write_failures()
    text = report.close()[0].read_text()
    assert "never succeeded" in text and "superseded" not in text and comparison_count <= len(runs)
