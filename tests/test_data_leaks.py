"""Labels, hold-outs, evaluation files and error messages do not expose a private row."""

import hashlib
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import miniatures
from data_files import ROWS, format_csv, format_xlsx, get_rows, read_data
from dpbench import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.own import LABEL, read_own

NUMBERED = [(f"row {number}", ("neg", "pos")[number % 2]) for number in range(1000)]


def get_error(*arguments, **options):
    with pytest.raises(UsageError) as caught:
        read_data(*arguments, **options)
    return str(caught.value)


def test_shifted_cell_does_not_become_a_label(tmp_path):
    content = format_csv([(*row, "") for row in NUMBERED[:20]], ("text", "label", "note")) + "Call me, on 555-0100,pos"
    inferred = get_error(tmp_path / "a.csv", content)
    declared = get_error(tmp_path / "a.csv", labels=["neg", "pos"])
    assert inferred.startswith("row 22 ") and "fewer than 10 rows" in inferred and "task.labels" in inferred
    assert declared.startswith("row 22 ") and "not in task.labels" in declared
    assert "555-0100" not in inferred + declared


def test_label_needs_ten_rows(tmp_path):
    assert "fewer than 10 rows" in get_error(tmp_path / "a.csv", format_csv(NUMBERED[:19]))
    assert read_data(tmp_path / "a.csv", format_csv(NUMBERED[:20])).labels == ["neg", "pos"]


def test_rare_class_directory_is_not_named(tmp_path):
    for name, image_count in (("cat", 10), ("dog", 10), ("jane-doe", 1)):
        (tmp_path / name).mkdir()
        for number in range(image_count):
            Image.new("L", (2, 2), number).save(tmp_path / name / f"{number}.png")
    for options in ({}, {"labels": ["cat", "dog"]}):
        message = get_error(tmp_path, kind="images", **options)
        assert message.startswith("subdirectory 3 ") and "jane-doe" not in message


def test_declared_labels_keep_their_order_spelling_and_empty_classes(tmp_path):
    data = read_data(tmp_path / "a.csv", "text,label\na,neg\nb, POS\n", labels=["Pos", "Neutral", "Neg"])
    assert (data.labels, data.train[LABEL]) == (["Pos", "Neutral", "Neg"], [2, 0])
    assert read_data(tmp_path / "a.csv", "text,label\na,1.0\n", labels=["0", "1"]).train[LABEL] == [1]
    content = '{"text": "a", "label": true}\n{"text": "b", "label": false}'
    assert read_data(tmp_path / "a.jsonl", content, labels=["false", "true"]).train[LABEL] == [1, 0]


@pytest.mark.parametrize("labels", [["a"], ["a", "a"], ["a", " "]])
def test_invalid_label_declaration_is_refused(tmp_path, labels):
    assert "2 to 32,768 distinct" in get_error(tmp_path / "a.csv", "text,label\nx,a\n", labels=labels)


@pytest.mark.parametrize("marker", ["NA", "N/A", "null", "NULL", "nan", "NaN", "None", "\\N", "<NA>"])
def test_missing_value_is_a_class_only_if_declared(tmp_path, marker):
    rows = [(text, marker if label == "pos" else label) for text, label in NUMBERED[:40]]
    message = get_error(tmp_path / "a.csv", format_csv(rows))
    assert message.startswith("row 3 ") and "missing value" in message
    assert get_rows(read_data(tmp_path / "a.csv", labels=["neg", marker])) == rows


def test_lower_case_none_is_a_class(tmp_path):
    assert read_data(tmp_path / "a.csv", format_csv(ROWS).replace("bad", "none")).labels == ["good", "none"]


def test_declared_codes_of_equal_value_stay_distinct(tmp_path):
    codes = miniatures.settings("task.labels=[250.00,250,250.0]", resolved=False).task.labels
    rows = [("a", "250"), ("b", "250.0"), ("c", "250.00")]
    json_lines = "\n".join(f'{{"text": "{text}", "label": {code}}}' for text, code in rows)
    assert read_data(tmp_path / "a.csv", format_csv(rows), labels=codes).train[LABEL] == [1, 2, 0]
    assert read_data(tmp_path / "a.jsonl", json_lines, labels=codes).train[LABEL] == [1, 2, 0]
    numeric_cell = format_xlsx([("text", "label"), ("a", 250.0)])
    assert "fits several of task.labels" in get_error(tmp_path / "a.xlsx", numeric_cell, labels=codes)


def get_held_texts(path, content, **options):
    data = read_data(path, content, holdout=0.1, **options)
    trained, held = (rows[data.inputs[0]] for rows in (data.train, data.held))
    assert not set(trained) & set(held)
    return set(held)


def test_holdout_is_the_documented_hash_of_the_text(tmp_path):
    digests = {text: hashlib.sha256(f'["{text}"]'.encode()).hexdigest() for text, _ in NUMBERED}
    expected = {text for text, digest in digests.items() if int(digest, 16) / 2**256 < 0.1}
    assert 70 < len(expected) < 130 and get_held_texts(tmp_path / "a.csv", format_csv(NUMBERED)) == expected
    assert get_held_texts(tmp_path / "a.csv", format_csv(NUMBERED[1:])) == expected - {"row 0"}
    relabelled = [json.dumps({"label": n % 3, "review": f" {text}"}) for n, (text, _) in enumerate(NUMBERED * 2)]
    assert get_held_texts(tmp_path / "a.jsonl", "\n".join(relabelled)) == expected


@given(st.lists(st.sampled_from(NUMBERED[60:200]), max_size=30), st.randoms())
def test_holdout_side_survives_insertion_duplication_and_shuffling(tmp_path_factory, added, random):
    path, rows = tmp_path_factory.getbasetemp() / "holdout.csv", NUMBERED[:60] + added
    random.shuffle(rows)
    before = get_held_texts(path, format_csv(NUMBERED[:200]))
    assert get_held_texts(path, format_csv(rows)) == before & {text for text, _ in rows}


def test_image_holdout_ignores_container_and_image_size(tmp_path):
    images = [Image.new("RGB", (12, 12), (shade,) * 3) for shade in range(40)]
    for shade, image in enumerate(images):
        (directory := tmp_path / "images" / str(shade % 2)).mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{shade}.bmp")
    datasets.Dataset.from_dict({"image": images, "label": [0, 1] * 20}).to_parquet(tmp_path / "a.parquet")
    held_shades = []
    for name, image_size in (("images", 4), ("a.parquet", 16)):
        data = read_own(TaskSettings(kind="images", path=str(tmp_path / name), holdout=0.3), image_size)
        held_shades.append({image.getpixel((0, 0))[0] for image in data.held[data.inputs[0]]})
    assert held_shades[0] == held_shades[1]


def test_empty_side_is_refused(tmp_path):
    assert "no evaluation rows, out of 20 (4 distinct)" in get_error(tmp_path / "a.csv", format_csv(), holdout=1e-6)


def test_legacy_flags_reproduce_released_data(tmp_path):
    """The expected values come from version 0.1.0."""
    (tmp_path / "a.csv").write_text(format_csv([(f"p{n}", f"  c{n}\n") for n in range(20)], ("prompt", "completion")))
    settings = TaskSettings(kind="generation", path=str(tmp_path / "a.csv"), holdout=0.2)
    data = read_own(settings, None, positional_holdout=True, legacy_cells=True)
    assert data.held[data.inputs[1]] == ["c2", "c3", "c11", "c13"] and len(data.train) == 16
    assert data.train.shelf.fingerprint.startswith("90aef66f9fc0cb36")
    assert read_data(tmp_path / "b.csv", format_csv()).train.shelf.fingerprint.startswith("5c350b6573a0d73a")


def write_evaluation_file(tmp_path, shared_rows, new_count):
    rows = shared_rows + [(f"new {number}", "neg") for number in range(new_count)]
    (tmp_path / "held.jsonl").write_text("\n".join(json.dumps({"text": text, "label": label}) for text, label in rows))
    return str(tmp_path / "held.jsonl")


@pytest.mark.parametrize(
    ("shared_rows", "new_count"),
    [
        (NUMBERED[::-1], 0),
        (NUMBERED[1:], 0),
        (NUMBERED[:1], 0),
        (NUMBERED[:10], 90),
        (NUMBERED[:21], 5000),
        ([(text.replace(" ", "  "), "pos") for text, _ in NUMBERED[:50]], 0),
    ],
)
def test_overlapping_evaluation_data_is_refused_with_the_count(tmp_path, shared_rows, new_count):
    eval_path = write_evaluation_file(tmp_path, shared_rows, new_count)
    message = get_error(tmp_path / "a.csv", format_csv(NUMBERED), eval_path=eval_path)
    assert message.startswith(f"{len(shared_rows)} of the {len(shared_rows) + new_count} evaluation rows")


@pytest.mark.parametrize(("shared_count", "new_count"), [(0, 1), (1, 30), (3, 100), (20, 980)])
def test_few_duplicates_are_accepted(tmp_path, shared_count, new_count):
    eval_path = write_evaluation_file(tmp_path, NUMBERED[:shared_count], new_count)
    assert (
        len(read_data(tmp_path / "a.csv", format_csv(NUMBERED), eval_path=eval_path).held) == shared_count + new_count
    )


def test_evaluation_data_adds_no_label(tmp_path):
    eval_path = write_evaluation_file(tmp_path, [("a", "other")], 0)
    assert "training data lacks" in get_error(tmp_path / "a.csv", format_csv(NUMBERED), eval_path=eval_path)


HEADLESS = [(f"hunter {number}", ("target", "walmart")[number % 2]) for number in range(20)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_csv(HEADLESS, None)),
        ("a.csv", format_csv(HEADLESS, None, delimiter=";")),
        ("a.tsv", format_csv(HEADLESS, None, delimiter="\t")),
        ("a.xlsx", format_xlsx(HEADLESS)),
    ],
    ids=["comma", "semicolon", "tab", "xlsx"],
)
def test_file_without_header_prints_no_cell_and_loses_no_row(tmp_path, capsys, name, content):
    messages = [
        get_error(tmp_path / name, content),
        get_error(tmp_path / name, kind="generation"),
        get_error(tmp_path / name, columns=["1"], label="2"),
        get_error(tmp_path / name, columns=["hunter 1"], label="walmart"),
    ]
    assert all("task.header=false" in message for message in messages)
    assert "named 1 to 2" in get_error(tmp_path / name, header=False)
    assert get_rows(read_data(tmp_path / name, header=False, columns=["1"], label="2")) == HEADLESS
    assert "hunter" not in "".join([*messages, *capsys.readouterr()])


def test_data_row_above_the_header_is_refused_and_a_title_is_not_quoted(tmp_path, capsys):
    assert "row 1 " in get_error(tmp_path / "a.csv", "hunter,good\n" + format_csv())
    assert get_rows(read_data(tmp_path / "a.csv", "Exported by,hunter\n" + format_csv())) == ROWS
    note = capsys.readouterr().err
    assert note.count("above the header") == 1 and "hunter" not in note
