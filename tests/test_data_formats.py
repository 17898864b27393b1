"""Every supported format gives the rows of a clean CSV, and ambiguous input is refused."""

import bz2
import gzip
import json
import lzma

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image

import miniatures
from data_files import ROWS, format_csv, format_xlsx, get_rows, read_data
from dpbench import UsageError
from dpbench.cli.overrides import prepare
from dpbench.settings import TaskSettings
from dpbench.tasks import json_files, text_files, workbooks
from dpbench.tasks.images import Images
from dpbench.tasks.own import LABEL, read_own

OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
TABLE = [("text", "label"), *ROWS]
FILES = {
    "a.xlsx": format_xlsx(TABLE),
    "titled.xlsx": format_xlsx([("Notes",)], [(), (None, "Reviews"), *((None, *row) for row in TABLE)]),
    "array.json": json.dumps(OBJECTS),
    "indented.json": "\ufeff\n" + json.dumps(OBJECTS, indent=2),
    "lines.json": JSON_LINES,
    "a.ndjson": JSON_LINES,
    "a.txt": format_csv(delimiter="\t"),
    "a.csv.gz": gzip.compress(format_csv().encode()),
    "a.tsv.bz2": bz2.compress(format_csv(delimiter="\t").encode()),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_format_matches_clean_csv(tmp_path, name):
    data = read_data(tmp_path / name, FILES[name])
    assert get_rows(data) == ROWS and (data.input_columns, data.label_column) == (["text"], "label")
    assert data.train.shelf.fingerprint == read_data(tmp_path / "b.csv", format_csv()).train.shelf.fingerprint


@pytest.mark.parametrize("name", [name for name in FILES if name.count(".") == 2])
def test_truncated_archive_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="not a whole"):
        read_data(tmp_path / name, FILES[name][:-12])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", format_csv()), ("a.jsonl", JSON_LINES)], ids=["csv", "jsonl"])
def test_encoding_is_named_in_the_error_and_applied(tmp_path, name, text, encoding):
    with pytest.raises(UsageError, match=r"line \d+ .* is not UTF-8; .*task\.encoding"):
        read_data(tmp_path / name, text.encode(encoding))
    assert get_rows(read_data(tmp_path / name, encoding=encoding)) == ROWS


def test_wrong_encoding_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is not utf-16"):
        read_data(tmp_path / "a.csv", format_csv(), encoding="utf-16")


def test_plain_text_has_one_example_on_each_line(tmp_path):
    lines = ['"Hello, message, bye', "    indented\tline", "text"]
    data = read_data(tmp_path / "a.txt", "\r\n\r\n".join(lines), kind="generation")
    assert get_rows(data) == [(line,) for line in lines]
    assert get_rows(read_data(tmp_path / "a.txt", "prompt\tcompletion\na\tb\n", kind="generation")) == [("a", "b")]


def test_workbook_values_are_those_of_a_csv_export(tmp_path):
    data = read_data(tmp_path / "a.xlsx", format_xlsx([TABLE[0], *[(7.0, True), (2.5, False)] * 10]))
    assert get_rows(data) == [("7", "true"), ("2.5", "false")] * 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", "PK", "not a whole, unencrypted Excel workbook"),
        ("a.xlsx", format_xlsx([]), "no rows"),
        ("a.xlsx", format_xlsx(TABLE, TABLE), "several worksheets"),
        ("a.xlsx", format_xlsx({3: TABLE[0], 5: ("secret", "#N/A")}), "row 5 .* formula error"),
        ("a.xlsx", format_xlsx({1: TABLE[0], 10**6: (None,) * 25 + ("secret",)}), "spans more than"),
        ("a.json", '[{"text": "secret", "label": 1},\n{"text"', "line 2 .* not valid JSON"),
        ("a.json", '[["secret", 1]]', "item 1 .* not a JSON object"),
        ("a.json", "[" * 10**6, "too deeply nested"),
        ("a.json", '[{"words": "secret", "label": 1}, {"words": "b", "label": 2}]', "the columns are 'words', 'label'"),
        ("a.json", "[]", "no rows"),
        ("a.json", '[{"sentence":"a","label":1},{"question":"secret","sentence":"b","label":1}]', "differ in the col"),
        ("a.csv.gz", "text,label\nsecret,1", r"not a whole \.gz file"),
        ("a.csv", "text,label\nsecret\0,1", "line 2 .* NUL character"),
        ("a.zip", "PK", r"not a \.csv"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_file_is_refused_without_quoting_a_cell(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        read_data(tmp_path / name, content)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "module", "limit"),
    [
        ("a.xlsx", workbooks, "MAX_UNCOMPRESSED_BYTES"),
        ("indented.json", json_files, "MAX_ARRAY_LENGTH"),
        ("array.json", text_files, "MAX_LINE_LENGTH"),
    ],
)
def test_size_limit_is_enforced(tmp_path, monkeypatch, name, module, limit):
    monkeypatch.setattr(module, limit, 500)
    with pytest.raises(UsageError, match="more than 500"):
        read_data(tmp_path / name, FILES[name])


def write_parquet(path, objects):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), path)


def test_shards_are_read_in_order(tmp_path):
    for name, objects in (("part-1", OBJECTS[7:]), ("part-0", OBJECTS[:7]), ("_temporary/part-0", OBJECTS)):
        write_parquet(tmp_path / f"{name}.parquet", objects)
    (tmp_path / "README.md").touch()
    for path in (tmp_path, tmp_path / "part-*.parquet"):
        data = read_data(path)
        assert get_rows(data) == ROWS and data.held is None
    with pytest.raises(UsageError, match="there is no"):
        read_data(tmp_path / "other-*.parquet")
    write_parquet(tmp_path / "part-2.parquet", [{"review": "a", "label": "good"}])
    with pytest.raises(UsageError, match=r"part-2\.parquet' has other columns"):
        read_data(tmp_path)
    (tmp_path / "more.csv").touch()
    with pytest.raises(UsageError, match=r"both Parquet files and 'more\.csv'"):
        read_data(tmp_path)


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "{}/0.parquet"])
def test_test_shards_are_not_trained_on(tmp_path, pattern):
    write_parquet(tmp_path / pattern.format("train"), OBJECTS)
    write_parquet(tmp_path / pattern.format("test"), [{"text": "new", "label": "bad"}])
    for path in (tmp_path, tmp_path / "**/*.parquet"):
        data = read_data(path, eval_split="test")
        assert get_rows(data) == ROWS and get_rows(data, data.held) == [("new", "bad")]
    write_parquet(tmp_path / pattern.format("extra"), OBJECTS)
    with pytest.raises(UsageError, match=r"extra.*is in none"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("kind", "header"),
    [
        ("generation", "source,text,target"),
        ("generation", "source,comment_text,target"),
        ("generation", "system_prompt,question,response"),
        ("generation", "text,summary"),
        ("generation", "prompt,text"),
        ("sentences", "question,text,label"),
        ("sentences", "premise,hypothesis,context,label"),
    ],
)
def test_ambiguous_columns_are_refused(tmp_path, kind, header):
    with pytest.raises(UsageError, match=r"several columns that fit task\.columns") as caught:
        read_data(tmp_path / "a.csv", f"{header}\n", kind=kind)
    assert "as in" not in str(caught.value)


@pytest.mark.parametrize("header", [("instruction", "context", "response"), ("instruction", "input", "output")])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_following_the_advice_keeps_every_prompt_column(tmp_path, header, suffix):
    rows = [("Greet.", "", "Hi"), ("Add.", "1, 2", "3")]
    json_lines = "\n".join(json.dumps({name: cell for name, cell in zip(header, row) if cell}) for row in rows)
    path = tmp_path / f"a.{suffix}"
    with pytest.raises(UsageError, match="several columns") as caught:
        read_data(path, format_csv(rows, header) if suffix == "csv" else json_lines, kind="generation")
    advice = str(caught.value).split()[-1]
    task = miniatures.settings("job=train", "task=generation", f"task.path={path}", advice).task
    data = read_own(task, None)
    assert get_rows(data) == [("Greet.", "Hi"), ("Add.\n\n1, 2", "3")] and data.input_columns == list(header)
    with pytest.raises(UsageError, match="no column named 'misspelt'"):
        read_data(path, kind="generation", columns=[header[0], "misspelt", header[2]])


def test_metadata_columns_are_not_ambiguous(tmp_path):
    content = format_csv(
        [("web", text, label, label) for text, label in ROWS], ("source", "text", "target", "label_text")
    )
    assert get_rows(read_data(tmp_path / "a.csv", content)) == ROWS


def test_label_column_cannot_be_an_input(tmp_path):
    with pytest.raises(UsageError, match="selected twice"):
        read_data(tmp_path / "a.csv", format_csv(), columns=["text", "label"])


def test_whitespace_of_generation_is_kept(tmp_path):
    header, rows = ("prompt", "completion"), [("def f():\n", "    return 1"), ("  x", "\tf(a, b)\n    y, z\n")]
    files = {
        "a.csv": format_csv(rows, header),
        "a.tsv": format_csv(rows, header, delimiter="\t"),
        "a.json": json.dumps([dict(zip(header, row)) for row in rows]),
        "a.xlsx": format_xlsx([header, *rows]),
    }
    for name, content in files.items():
        assert get_rows(read_data(tmp_path / name, content, kind="generation")) == rows
    padded = read_data(tmp_path / "a.csv", 'prompt, completion\na, b\nc, "  d, e"\nf,"g"\n', kind="generation")
    assert get_rows(padded) == [("a", "b"), ("c", "  d, e"), ("f", "g")]
    unpadded = read_data(tmp_path / "a.csv", "prompt, completion\na,b\nc,  d\n", kind="generation")
    assert get_rows(unpadded) == [("a", "b"), ("c", "  d")]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("sentences", 'text,label\na,x\n"secret,y\nb,x\nc,x\n12 inch",y\nd,x'),
        ("sentences", 'text,label\na,x\n"secret,x\nb",y\n"two\nlines",y'),
        ("sentences", 'label,text\nx,a\nx,"secret\ny,b"\ny,c'),
        ("sentences", 'text,label,note\na,x,\nb,y,"secret\nc,x\nd,y,12"'),
        ("generation", 'prompt,completion\na,b\n"secret,c\nd,e\nf",g\n' + 'h,"i\nj"\n' * 20),
        ("generation", 'prompt,completion\na,b\nc,"secret\nd,e"\nf,g'),
        ("generation", 'prompt,completion\na,b\n"secret,c\nd,e\nf,g\nwell, h",i'),
        ("sentences", 'text,label\na, x\n"secret, y\nb, x\nc", y\nd, x'),
    ],
    ids=range(8),
)
def test_stray_quotes_are_refused_with_the_row(tmp_path, kind, text, separator):
    labels = ["x", "y"] if kind == "sentences" else []
    with pytest.raises(UsageError, match=r"row 3 .* opens a quote") as caught:
        read_data(tmp_path / "a.csv", text.replace(",", separator), kind=kind, labels=labels)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("kind", ["sentences", "generation"])
def test_multiline_cells_with_commas_are_accepted(tmp_path, kind):
    texts = ["Dear Bob,\nit was good, good\nthanks, Ann", "Well, bad\nreally", "a,b\n1,2\n3,4", "Hi,\nbye"]
    texts.append("f(a,b,c)\ng(x,good,z)\nend")
    rows = [(text, label) for text in texts for label in ("good", "bad")] * 3
    header = ("text", "label") if kind == "sentences" else ("prompt", "completion")
    assert get_rows(read_data(tmp_path / "a.csv", format_csv(rows, header), kind=kind)) == rows


def test_multiline_cells_that_resemble_rows_are_accepted_on_request(tmp_path):
    rows = [("What is the price?", "Price:\n$1,200"), ("a", "b")]
    content = format_csv(rows, ("prompt", "completion"))
    with pytest.raises(UsageError, match=r"task\.multiline_cells=true"):
        read_data(tmp_path / "a.csv", content, kind="generation")
    assert get_rows(read_data(tmp_path / "a.csv", content, kind="generation", multiline_cells=True)) == rows


@pytest.mark.parametrize("content", ['{"secret a": "x", "secret b": "y"}', '{"secret a": "x"}\n{"secret b": "y"}'])
def test_json_keys_that_are_data_are_not_listed(tmp_path, content):
    with pytest.raises(UsageError, match="no column") as caught:
        read_data(tmp_path / "a.json", content)
    assert "secret" not in str(caught.value)


def make_drawing(mode):
    """Returns an 8 × 8 image with an opaque black left half and a transparent black right half, and save options."""
    right_half = np.tile(np.arange(8) >= 4, (8, 1)).astype(np.uint8)
    if mode in ("RGBA", "LA"):
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(255 - 255 * right_half))
        return image, {}
    image = Image.fromarray(right_half)
    if mode == "P":
        image.putpalette([0] * 6)
    return image.convert(mode), {"transparency": (1, 1, 1) if mode == "RGB" else 1}


@pytest.mark.parametrize(
    ("mode", "suffix"), [*((mode, "png") for mode in ("RGBA", "LA", "P", "L", "RGB")), ("P", "gif"), ("RGBA", "tiff")]
)
def test_transparency_is_composited_onto_white(tmp_path, mode, suffix):
    image, options = make_drawing(mode)
    (tmp_path / "a").mkdir()
    image.save(path := tmp_path / f"a/0.{suffix}", **options)
    expected = np.broadcast_to(np.repeat([0, 255], 4)[:, None], (8, 8, 3))
    data = read_data(tmp_path, kind="images", labels=["a", "b"])
    np.testing.assert_array_equal(data.train[data.inputs[0]][0], expected)
    table = datasets.Dataset.from_dict({"img": [str(path)], "label": [0]}).cast_column("img", datasets.Image())
    examples = Images(TaskSettings(columns=["img"], label="label"), 8, [0.5] * 3, [0.5] * 3).encode(table)
    np.testing.assert_array_equal(examples.collate(np.array([0]))["pixels"][0], expected)


def write_image_tree(root, *directories):
    """Writes 10 distinct images into each directory. Their red channel is the directory's index."""
    for index, directory in enumerate(directories):
        (root / directory).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (2, 2), (index, number, 0)).save(root / directory / f"{number}.png")


def get_directory_indices(data, rows):
    return sorted({image.getpixel((0, 0))[0] for image in rows[data.inputs[0]]})


@pytest.mark.parametrize(
    ("train", "held"), [("train", "test"), ("Training", "Testing"), ("train", "val"), ("seg_train", "test_set")]
)
def test_split_directories_are_read_as_splits(tmp_path, train, held):
    write_image_tree(tmp_path, f"{train}/cat", f"{train}/dog", f"{held}/cat", f"{held}/dog")
    (tmp_path / "README.txt").touch()
    data = read_data(tmp_path, kind="images", eval_split="test")
    assert data.labels == ["cat", "dog"] and data.train[LABEL] == data.held[LABEL] == [0] * 10 + [1] * 10
    assert (get_directory_indices(data, data.train), get_directory_indices(data, data.held)) == ([0, 1], [2, 3])
    assert read_data(tmp_path / train, kind="images").held is None


def test_eval_split_selects_among_split_directories(tmp_path):
    write_image_tree(tmp_path, "train/cat", "train/dog", "test/cat", "valid/dog")
    for eval_split, expected in (("test", [2]), ("validation", [3])):
        data = read_data(tmp_path, kind="images", eval_split=eval_split)
        assert get_directory_indices(data, data.held) == expected
    with pytest.raises(UsageError, match="no split 'other'"):
        read_data(tmp_path, kind="images", eval_split="other")


@pytest.mark.parametrize(
    ("directories", "expected_labels"),
    [
        (["car", "train", "test_tube"], ["car", "test_tube", "train"]),
        (["test_negative", "test_positive"], ["test_negative", "test_positive"]),
        (["cat/a", "cat/b", "dog/c"], ["cat", "dog"]),
        (["train/cat", "train/dog", "test"], ["cat", "dog"]),
    ],
)
def test_class_directories_are_not_mistaken_for_splits(tmp_path, directories, expected_labels):
    write_image_tree(tmp_path, *directories)
    data = read_data(tmp_path, kind="images")
    assert data.labels == expected_labels and data.held is None


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["2024/cat", "2024/dog", "2025/cat", "2025/dog"], "look like splits"),
        (["train/cat", "train/dog", "extra"], "look like splits"),
        (["train/cat", "train_augmented/cat", "test/cat"], "both train splits"),
        (["train", "test"], "in no class"),
    ],
)
def test_ambiguous_directory_layout_is_refused(tmp_path, directories, message):
    write_image_tree(tmp_path, *directories)
    with pytest.raises(UsageError, match=message):
        read_data(tmp_path, kind="images")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Customer's comment,Agent's reply", ["Customer's comment", "Agent's reply"]),
        ("Comment [EN]", ["Comment [EN]"]),
        ("[EN] question,answer [DE]", ["[EN] question", "answer [DE]"]),
        ("[Comment [EN], Size (w, h)]", ["Comment [EN]", "Size (w, h)"]),
        ("['a, b',\"c]\"]", ["a, b", "c]"]),
        ("'a, b',12\"", ["a, b", '12"']),
        ("[-1,007,1e3,true,False,null,\\N]", ["-1", "007", "1e3", "true", "False", "null", "\\N"]),
        ("[]", []),
    ],
)
def test_command_line_lists_are_text(value, expected):
    task = miniatures.settings(f"task.columns={value}", f"task.labels={value}", resolved=False).task
    assert task.columns == task.labels == expected


@given(st.lists(st.sampled_from([*"'\"\\[](){}$=:,*é ", "${a}"]), max_size=6).map("".join))
def test_command_line_text_is_verbatim(characters):
    value = f"a{characters}"
    for override in OverridesParser.create().parse_overrides(prepare([f"task.label={value}", f"task.path={value}"])):
        assert OmegaConf.create({"text": override.value()}).text == value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=text task.encoding=ansi2", "not a text encoding"),
        ("task=text task.encoding=base64", "not a text encoding"),
        ("task=text task.columns=a,b,c", "at most 2"),
        ("task=generation task.labels=a,b", "task.labels is for"),
        ("task=generation task.columns=a task.label=b", "last of task.columns"),
    ],
)
def test_invalid_data_settings_are_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        miniatures.settings("job=train", "task.path=a.csv", *overrides.split())
