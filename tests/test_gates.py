"""Each regression gate passes what is unchanged, and catches a planted regression."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest

import counts
from dpbench import records
from dpbench.clipping import ghost
from test_resume import SAMPLES

BASELINE = json.loads(counts.BASELINE.read_text())


def test_the_counts_catch_a_wasted_product_and_a_wasted_copy(monkeypatch):
    cell, gram = "gpt2 ghost", ghost._compute_gram_strip
    baseline = {cell: counts.count(cell)}
    assert counts.rises(baseline, [cell]) == [] and counts.rises({}, [cell]) == [f"{cell}: no baseline"]
    assert BASELINE.keys() == set(counts.CELLS)
    monkeypatch.setattr(ghost, "_compute_gram_strip", lambda *arguments: [gram(*arguments), gram(*arguments)][0])
    assert "flops rose" in counts.rises(baseline, [cell])[0]
    monkeypatch.setattr(
        ghost, "_compute_gram_strip", lambda factor, *rest: gram(factor.repeat_interleave(9, 0)[::9], *rest)
    )
    assert "peak_tensor_bytes rose" in counts.rises(baseline, [cell])[-1]


def test_the_timings_catch_a_slowdown(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # by which pytest-benchmark would turn itself off
    (tmp_path / "slow.py").write_text(
        "import time\nfrom dpbench.privacy import accounting\nfast = accounting._by_pld\n"
        "accounting._by_pld = lambda *arguments: time.sleep(1) or fast(*arguments)\n"
    )
    timings = Path(counts.__file__).with_name("test_timings.py")
    command = [sys.executable, "-m", "pytest", f"{timings}::test_accounting", "--benchmark-min-rounds=1"]
    subprocess.run([*command, "--benchmark-save=base"], cwd=tmp_path, check=True, capture_output=True)
    gate = ["-p", "slow", "--benchmark-compare", "--benchmark-compare-fail=min:50%"]
    done = subprocess.run([*command, *gate], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "Performance has regressed" in done.stdout + done.stderr


def scale(job, factor, *names, part="metrics"):
    def change(found):
        for name in names:
            value = found[job][part][name]
            found[job][part][name] = [each * factor for each in value] if isinstance(value, list) else value * factor

    return change


def slower_elsewhere(found):
    scale("speed", 9, "step_s", "step_samples_s")(found)
    found["speed"]["env"]["hardware"]["cpu"] = "another"


def slower_but_scattered(found):
    scale("speed", 2, "step_s", "step_samples_s")(found)
    found["speed"]["metrics"]["step_samples_s"].append(0.0)


@pytest.mark.parametrize(
    ("change", "code", "shown"),
    [
        (lambda found: None, 0, "7 runs compared: 0 regressions, 0 improvements"),
        (lambda found: found["speed"]["config"].update(later_setting=1), 0, "7 runs compared"),
        (scale("speed", 1.2, "step_s", "step_samples_s"), 0, "0 regressions"),
        (slower_but_scattered, 0, "0 regressions"),
        (slower_elsewhere, 0, "other hardware"),
        (scale("speed", 0.3, "step_s", "step_samples_s"), 0, "1 improvements"),
        (scale("train", 0.99, "accuracy"), 0, "0 regressions"),
        (scale("speed", 3, "step_s", "step_samples_s"), 1, "`step_s`"),
        (scale("speed", 1.001, "flops"), 1, "`flops`"),
        (scale("speed", 1.2, "peak_memory_bytes"), 1, "`peak_memory_bytes`"),
        (scale("train", 0.8, "accuracy"), 1, "`accuracy`"),
        (scale("train", 1.1, "epsilon", part="privacy"), 1, "`epsilon`"),
        (scale("train", 0.5, "noise_multiplier", part="privacy"), 1, "`noise_multiplier`"),
        (scale("factorize", 1.01, "error"), 1, "`error`"),
        (lambda found: found["audit"]["metrics"].update(exceeds_reported=True), 1, "`exceeds_reported`"),
        (lambda found: found["train"].update(status="oom", metrics={}), 1, "| ok | oom | **regression** |"),
        (lambda found: found.pop("lmo"), 1, "missing"),
    ],
)
def test_compare_flags_what_is_beyond_the_noise(dpbench, tmp_path, change, code, shown):
    found = deepcopy({each["job"]: each for each in records.read_all(SAMPLES / "records-1")})
    change(found)
    for job, record in found.items():
        records.write(tmp_path / f"{job}.json", record)
    result = dpbench("compare", SAMPLES / "records-1", tmp_path)
    assert result[0] == code and shown in result[1]
