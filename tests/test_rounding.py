"""A displayed ε or δ is never below its true value, and a displayed lower bound is never above it."""

import csv
import io
import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pandas import DataFrame

from dpbench import records
from dpbench.privacy.composition import RunBudget, compose_runs
from dpbench.privacy.rounding import format_delta, round_down, round_up
from dpbench.report import formats
from dpbench.report.compare import compare
from dpbench.report.exhibits import SECTIONS
from dpbench.report.runs import tabulate
from dpbench.report.sweeps import sweeps
from dpbench.report.tables import tables

SAMPLES = Path(__file__).with_name("samples") / "records-1"
EPSILONS = st.floats(1e-6, 1e7)
# The floats just above a displayable value, at which binary scaling loses the excess.
NEAR_GRID = st.builds(
    lambda digits, exponent: math.nextafter(float(f"{digits}e{exponent}"), math.inf),
    st.integers(1000, 9999),
    st.integers(-8, 0),
)


def read_sample(job):
    (path,) = SAMPLES.glob(f"{job}-*.json")
    return json.loads(path.read_text())


def get_column(table, header):
    (column,) = (column for column in table.columns if column.header.plain == header)
    return [cell.plain for cell in column.cells]


@given(EPSILONS | NEAR_GRID)
@example(math.nextafter(1.126, 2))
@example(9.9996)
def test_formatted_bounds_enclose_the_value_tightly(value):
    assert value <= float(round_up(value)) <= value * 1.001
    assert value >= float(round_down(value)) >= value * 0.999


@given(st.floats(1e-30, 1))
def test_delta_never_rounds_down(delta):
    assert delta <= float(format_delta(delta)) <= delta * 1.01


def test_displayable_values_are_unchanged():
    assert [round_up(value) for value in (1.1, 8, 0.07)] == ["1.100", "8.000", "0.07000"]
    assert format_delta(1e-5) == "1e-05"


@given(st.lists(st.tuples(EPSILONS, st.floats(0, 1e-3)), min_size=1, max_size=8))
def test_composition_is_at_least_the_exact_sum(budgets):
    totals = compose_runs([RunBudget("run", None, *budget) for budget in budgets])
    for total, values in zip(totals, zip(*budgets)):
        assert Fraction(str(total)) >= sum(Fraction(str(value)) for value in values)
        assert total == pytest.approx(math.fsum(values), rel=1e-14)


@given(EPSILONS)
def test_every_table_format_rounds_bounds_to_the_safe_side(value):
    table = DataFrame({"ε": [value], "δ": [value / 1e8], "Audited ε": [value]})
    rows = [
        formats.markdown(table).splitlines()[2].strip("| ").split(" | "),
        formats.latex(table).splitlines()[4].removesuffix(r" \\").split(" & "),
        formats.web(table).split("<tr><td>")[1].split("</td></tr>")[0].split("</td><td>"),
        list(csv.reader(io.StringIO(formats.comma_separated(table))))[1],
    ]
    for row in rows:
        epsilon, delta, audited = (float(cell.replace(",", "")) for cell in row)
        assert audited <= value <= epsilon <= 1.01 * value and value / 1e8 <= delta


def test_sweep_table_rounds_epsilon_up_and_shows_delta():
    runs = [read_sample("train"), read_sample("train")]
    for run, epsilon in zip(runs, (1.8529, 10.049)):
        run["privacy"]["epsilon"] = run["config"]["privacy"]["epsilon"] = epsilon
    (exhibit,) = sweeps(runs)
    table = exhibit.table(None)[["privacy.epsilon", "ε", "δ"]]
    assert formats.markdown(table).splitlines()[2:] == ["| 1.86 | 1.86 | 7.43e-06 |", "| 10.1 | 10.1 | 7.43e-06 |"]


def test_terminal_tables_round_bounds_to_the_safe_side():
    audit, lmo = read_sample("audit"), read_sample("lmo")
    audit["metrics"]["audited_epsilon"], audit["privacy"]["epsilon"] = 0.56789, 1.00001
    lmo["metrics"]["released"][0] |= {"bound_epsilon": 2.0001, "limit_epsilon": 1.9999}
    audit_table, training_table, released_table, *_ = tables([audit, read_sample("train"), lmo])
    assert get_column(audit_table, "audited") + get_column(audit_table, "reported ε") == ["0.5678", "1.001"]
    assert get_column(training_table, "δ") == ["7.43e-06"]  # 1 / (2 · 67349) = 7.424e-6
    shown = [get_column(released_table, header)[0] for header in ("bound\nepsilon", "limit\nepsilon", "δ")]
    assert shown == ["2.001", "1.999", "1e-10"]


def test_exhibit_of_upper_and_lower_bounds_rounds_each_to_its_side():
    lmo = read_sample("lmo")
    for row in lmo["metrics"]["released"]:
        row |= {"bound_epsilon": 2.001, "limit_epsilon": 1.999}
    (exhibit,) = (exhibit for section in SECTIONS.values() for exhibit in section if exhibit.name == "lmo-labels")
    text = formats.markdown(exhibit.table(tabulate([lmo])))
    assert "| the run: proven | 0.3 | 2.01 | 1e-10 |" in text and "| the run: limit | 0.3 | 1.99 | 1e-10 |" in text


def test_compare_rounds_epsilon_up_and_flags_a_larger_delta():
    base, head = read_sample("train"), read_sample("train")
    head["privacy"] |= {"epsilon": 9.0000001, "delta": 1e-3}
    comparison = compare([base], [head])
    assert "| ε = 7.999 at δ = 7.43e-06 | ε = 9.001 at δ = 0.001 |" in comparison.markdown
    assert comparison.regressions == 2


def test_every_training_run_in_the_report_names_its_delta():
    runs = tabulate(records.read_all(SAMPLES))
    assert [work.rpartition(", ")[2] for work in runs[runs["job"] == "train"]["work"]] == ["δ = 7.43e-06"]
