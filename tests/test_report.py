"""`dpbench reproduce` and `dpbench report`."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pandas import DataFrame

import dpbench as api
from dpbench.cli.commands import options
from dpbench.cli.reproduce import plan_cells
from dpbench.jobs.bsr import _sixteen_bands
from dpbench.records import read_all
from dpbench.report import formats
from dpbench.report.claims import CLAIMS
from dpbench.report.exhibits import SECTIONS
from dpbench.report.exhibits.bitfit import _crossover
from dpbench.report.recipes import follows_a_paper
from dpbench.report.runs import exponent, frame, scores, tabulate

ROOT = Path(__file__).parents[1]
PAPERS_RECIPE = "train-roberta-base-sst2-bitfit-5bf1f49b3fd5"
HOSTILE = r"=1+$x_{|<b>*a*&\input%"


def record(pattern):
    return json.loads(min(ROOT.glob(f"results/**/{pattern}.json")).read_text())


def test_the_committed_report_is_what_its_records_give(dpbench, tmp_path):
    shutil.copytree(
        ROOT / "results", tmp_path / "results", ignore=shutil.ignore_patterns("local", "tables", "REPORT.md")
    )
    (tmp_path / "results" / "local").mkdir()
    (tmp_path / "results" / "local" / "own.json").write_text("not read")
    code, out, _ = dpbench("report")
    assert code == 0 and "your own runs are left out" in out
    for name in ("REPORT.md", *(f"tables/{each.name}" for each in (ROOT / "results" / "tables").glob("*.md"))):
        assert (tmp_path / "results" / name).read_text() == (ROOT / "results" / name).read_text(), "run dpbench report"
    assert {each.name for each in (tmp_path / "plots").iterdir()} == {each.name for each in (ROOT / "plots").iterdir()}
    page = (tmp_path / "results" / "report.html").read_text()
    assert all(link.startswith(("#", '"data:image/png')) for link in re.findall(r"(?:src|href)=(\S+)", page))


def test_a_run_resumes_marks_what_it_lacks_and_keeps_to_its_folder(dpbench, tmp_path):
    command = "reproduce", "biases", "vision", "model=resnet18", f"data_dir={tmp_path}"
    code, out, err = dpbench(*command)
    assert code == 0 and "[1/4, about" in err and "3 of 4 runs gave no result" in err
    assert {each.name for each in tmp_path.iterdir()} == {"results"} and not (tmp_path / "results/REPORT.md").exists()
    text = (tmp_path / "results/local/REPORT.md").read_text()
    assert "| bitfit-1 | reproduced at reduced scale |" in text and "| bitfit-10 | not run |" in text
    assert "no data for task=cifar10" in text
    (counted,) = (each["metrics"] for each in read_all(tmp_path / "results/local") if each["job"] == "count")
    assert counted["pretrained_biases"] == 64 * 5 + (128 + 256 + 512) * 5
    assert counted["pretrained_parameters"] == 11_689_512 - 513_000  # torchvision's figure, less its classifier
    code, out, _ = dpbench("experiment=biases", "model=resnet18")
    assert code == 0 and "already run" in out


def test_every_configuration_of_the_papers_scale_passes_a_dry_run(dpbench, tmp_path):
    code, out, _ = dpbench("reproduce", "scale=paper", "dry_run=true")
    assert code == 0 and {line.split(":")[0] for line in out.splitlines()[:-1]} == {*options("experiment")}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reproduce bias", "did you mean 'biases'"),
        ("reproduce scale=huge", "scale"),
        ("experiment=biases --config-dir=.", "no option such as"),
        ("reproduce gpu", "nothing to run"),
        ("reproduce biases step=3", "unknown key 'step'"),
        ("reproduce e2e scale=standard dry_run=true model=roberta-base", "needs a causal language model"),
        ("reproduce e2e scale=standard dry_run=true epochs=1", "steps and epochs"),
        ("report", "holds no records"),
        ("job=bsr steps=5", "from 40 to 8000"),
    ],
)
def test_a_mistake_is_named(dpbench, arguments, message):
    code, _, err = dpbench(*arguments.split())
    assert code == 2 and message in err and err.count("\n") == 1


def test_claims_and_exhibits_name_experiments_that_exist():
    for each in (*CLAIMS, *(exhibit for section in SECTIONS.values() for exhibit in section)):
        assert {word for word in each.experiment.split() if "=" not in word} <= {*options("experiment")}


def test_standard_holds_quick_and_a_later_value_counts():
    quick, standard = (
        [cell.settings for cell in plan_cells(["vision"], scale, ["seed=7"])] for scale in ("quick", "standard")
    )
    assert standard[: len(quick)] == quick != standard and {each.seed for each in standard} == {7}


def test_a_sweep_of_ones_own_is_drawn_with_each_machine_apart(dpbench, tmp_path):
    for number, (machine, length) in enumerate([("one", 8), ("one", 64), ("two", 8), ("two", 64)]):
        made = record("speed-gpt2-large*")
        made["config"] |= {"seq_len": length, "mech": HOSTILE}
        made["env"]["hardware"]["gpu"] = machine + HOSTILE
        made["metrics"]["examples_per_s"] = number + 1
        (tmp_path / f"{number}.json").write_text(json.dumps(made))
    assert dpbench("report", tmp_path)[0] == 0
    rows = list(csv.DictReader((tmp_path / "tables/sweep-1.csv").read_text().splitlines()))
    assert [(row["Hardware"][:3], row["seq_len"], row["Examples/s"]) for row in rows] == [
        ("one", "8", "1"),
        ("one", "64", "2"),
        ("two", "8", "3"),
        ("two", "64", "4"),
    ]
    assert (tmp_path / "plots/sweep-1-1.pdf").read_bytes().startswith(b"%PDF")
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_text_stays_text_in_every_format():
    table = DataFrame({HOSTILE: [HOSTILE], "ε": [-0.123456]})
    assert list(csv.reader(io.StringIO(formats.comma_separated(table))))[1] == [f"'{HOSTILE}", "-0.123456"]
    assert formats.markdown(table).splitlines()[2] == r"| =1+\$x\_{\|\<b\>\*a\*\&\\input% | -0.123 |"
    assert r"=1+\$x\_\{$|$$<$b$>${*}a{*}\&\textbackslash{}input\% & $\varepsilon$ \\" in formats.latex(table)


def test_seeds_are_averaged_and_other_settings_are_not():
    def run(seed, accuracy, rate, day):
        made = record(PAPERS_RECIPE) | {"finished": day}
        made["config"] |= {"seed": seed, "optimizer": {"lr": rate}}
        return made | {"metrics": made["metrics"] | {"accuracy": accuracy, "eval_examples": 100}}

    runs = [run(0, 0.1, 9, "1"), run(2, 0.1, 9, "2"), run(0, 0.2, 1, "3"), run(0, 0.7, 1, "4"), run(1, 0.9, 1, "5")]
    (row,) = scores(tabulate(runs)).to_dict("records")
    assert (row["score"], row["runs"], row["error"]) == pytest.approx((80, 2, np.hypot(4, 10)))
    assert scores(frame([])).empty


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("config", {"batch_size": 8}),
        ("config", {"epochs": 1}),
        ("privacy", {"delta": 0.1}),
        ("privacy", {"examples": 9999}),
    ],
)
def test_a_changed_recipe_is_not_the_papers(part, change):
    made = record(PAPERS_RECIPE)
    assert follows_a_paper(made) and not follows_a_paper(made | {part: made[part] | change})


def test_a_budget_is_rounded_up_and_a_given_key_has_none():
    made = record(PAPERS_RECIPE)
    made["privacy"]["epsilon"] = 1.04
    assert list(tabulate([made])["budget"]) == [1.1]
    made["config"]["privacy"]["key"] = "given"
    assert tabulate([made]).empty


def test_fits():
    lengths = np.array([8.0, 32, 128])
    assert exponent(lengths, 3 * lengths**2) == pytest.approx(2)
    assert _crossover(lengths, lengths / 50) == pytest.approx(50) and np.isnan(_crossover(lengths, lengths))


def test_normalised_columns_against_dense_matrices():
    (row,) = (each for each in _sixteen_bands(32) if each["kind"] == "normalised")
    strategy = api.factorize("toeplitz", steps=32, bands=16).matrix()
    decoder = np.tri(32) @ np.linalg.inv(strategy / np.linalg.norm(strategy, axis=0))
    assert row["error"] == pytest.approx(np.sqrt(2) * np.linalg.norm(decoder) / np.sqrt(32))
