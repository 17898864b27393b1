"""A user's files: every way of saving them gives one result or a clear message, and nothing of them leaks."""

import csv
import hashlib
import json
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dpbench as library
import miniatures
from data_files import ROWS, format_csv, get_rows, read_data
from dpbench.jobs.train import train
from dpbench.jobs.workload import Workload
from dpbench.tasks.own import LABEL
from test_cli import stored
from test_resume import start

SAVED = {
    "clean.csv": format_csv(),
    "marked.CSV": "\ufeff" + format_csv(),
    "semicolons.csv": format_csv(delimiter=";"),
    "announced.csv": "sep=;\n" + format_csv(delimiter=";"),
    "tabs.csv": format_csv(delimiter="\t"),
    "tabs.tsv": format_csv(delimiter="\t", lineterminator="\n"),
    "mac.csv": format_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "titled.csv": "Reviews, 2026;\n;\n" + format_csv(delimiter=";"),
    "gaps.csv": format_csv([(), ROWS[0], ("", ""), *ROWS[1:], (" ",), ()]),
    "shouted.csv": format_csv(
        [(text, label.upper() if len(text) < 9 else f" {label}") for text, label in ROWS], (" TEXT", "Label ")
    ),
    "wide.csv": format_csv(
        [(n, label, text, "", "") for n, (text, label) in enumerate(ROWS)], ("", "Class", "Review", "", "")
    ),
    "lines.jsonl": "\n\n".join(json.dumps({"Label": label, "text": text}) for text, label in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    data = read_data(tmp_path / name, SAVED[name])
    assert get_rows(data) == ROWS and data.held is None
    assert data.train.shelf.fingerprint == read_data(tmp_path / "clean.csv", format_csv()).train.shelf.fingerprint


def test_parquet_and_the_hub_give_them_too(tmp_path, monkeypatch):
    table = datasets.Dataset.from_list([{"Sentence": text, "label": label} for text, label in ROWS])
    table.to_parquet(tmp_path / "rows.parquet")
    assert get_rows(read_data(tmp_path / "rows.parquet")) == ROWS
    hub = {("owner/name", "train"): table.class_encode_column("label")}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, split: hub[path, split])
    assert get_rows(read_data("owner/name")) == ROWS
    with pytest.raises(library.UsageError, match="the hub gave no split"):
        read_data("owner/other")


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\t#"), min_size=1).map(str.strip)


@given(st.lists(TEXTS.filter(bool), min_size=2, max_size=8), st.sampled_from(",;\t|"))
def test_any_text_survives_a_sheet(tmp_path_factory, texts, separator):
    rows = [(text, "ab"[number % 2]) for number, text in enumerate(texts)] * 10
    assert (
        get_rows(read_data(tmp_path_factory.getbasetemp() / "any.csv", format_csv(rows, delimiter=separator))) == rows
    )


def test_numbers_as_labels_keep_their_order(tmp_path):
    data = read_data(tmp_path / "a.csv", "text;label\n" + "a;10\nb;2,0\nc;2\nd;10.0\n" * 5)
    assert (data.labels, data.train[LABEL]) == (["2", "10"], [1, 0, 0, 1] * 5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "words;stars\na;1\n", "no column that fits task.columns"),
        ("a.csv", "text,stars\na,1\n", "task.label"),
        ("a.csv", "text,review,label\na,b,1\n", "several columns that fit task.columns"),
        ("a.csv", "text,label,Label\na,1,2\n", "two columns named 'label'"),
        ("a.csv", "text,label\na,x\n\nsecret,\n", "row 4 .* has no label"),
        ("a.csv", "text,label\na,x\nsecret\n", "row 3 .* has no label"),
        ("a.csv", "text,label\n,secret\n", "row 2 .* has no text"),
        ("a.csv", "text,label\na,x\nsecret, too,y\n", "row 3 .* more cells"),
        ("a.csv", "text,label,,\na,x,,\nsecret, too,y,,\n", "row 3 .* more cells"),
        ("a.csv", "text,label,notes\na,x,\nb, secret,y,\n", "row 3 .* more cells"),
        ("a.csv", "text,label\na,x\nb,#N/A\n", "row 3 .* #N/A"),
        ("a.csv", "note\nsecret, too\nb\n", "no column that fits task.columns"),
        ("a.csv", "Title\nwords;stars\na;1\n", "no column that fits task.columns"),
        ("a.tsv", 'text\tlabel\n"secret\tx\nb\tx\nc"\ty\n', "row 2 .* task.quotes=false"),
        ("a.csv", "text,label\na,x\ntext,label\n", "row 3 .* repeats the header"),
        ("a.tsv", 'text\tlabel\n"secret\tx\nb\ty\n', "row 2 .* task.quotes=false"),
        ("a.csv", "text,label\na,x\nsecret é,y\n".encode("cp1252"), "line 3 .* not UTF-8"),
        ("a.csv", format_csv().encode("utf-16"), "line 1 .* not UTF-8"),
        ("a.csv", "text,label\na,x\nb,x\n", "the same label"),
        ("a.csv", "text,label\na,x\nb,y\nc,secret\n", "a label of their own"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "secret",', "line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "secret"}', "line 2 .* has no label"),
        ("a.jsonl", '{"text": ["secret"], "label": 1}', "is a list"),
        ("a.parquet", "text,label", "not a whole Parquet file"),
    ],
)
def test_a_bad_file_gets_its_cause_and_row_but_no_cell(tmp_path, name, content, message):
    with pytest.raises(library.UsageError, match=message) as caught:
        read_data(tmp_path / name, content)
    assert "secret" not in str(caught.value)


def test_a_cell_of_the_data_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(library.UsageError, match="does not start with a header"):
        read_data(tmp_path / "a.csv", "type,note\npost,hi\ncomment,hello\npost,bye\n", kind="generation")


def test_given_columns_and_raw_quotes(tmp_path):
    content = 'My words\tStars\n"so" good\t5\n"bad\t1\n'
    data = read_data(tmp_path / "a.tsv", content, columns=["my words"], label="stars", labels=["1", "5"], quotes=False)
    assert get_rows(data) == [('"so" good', "5"), ('"bad', "1")]
    assert (data.input_columns, data.label_column) == (["My words"], "Stars")
    assert miniatures.settings("task.columns=My words (1),b", resolved=False).task.columns == ["My words (1)", "b"]


def write_images(root):
    for number in range(24):
        folder = root / ("Dark", "light")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        mode, suffix = [("RGB", "JPG"), ("L", "png"), ("RGBA", "png")][number % 3]
        Image.new("L", (9 + number, 40), 200 * (number % 2)).convert(mode).save(folder / f"{number}.{suffix}")
    (root / ".DS_Store").touch()
    (root / "light/Thumbs.db").touch()
    return root


def test_a_folder_of_images(tmp_path):
    data = read_data(write_images(tmp_path), kind="images")
    pixels = np.stack(data.train[data.inputs[0]])
    assert data.labels == ["Dark", "light"] and pixels.shape == (24, 8, 8, 3)
    assert pixels.mean((1, 2, 3)) == pytest.approx(200 * np.array(data.train[LABEL]), abs=1)
    (tmp_path / "Dark/1.png").write_bytes((tmp_path / "light/1.png").read_bytes()[:50])
    with pytest.raises(library.UsageError, match=r"Dark/1\.png' is not a whole image"):
        read_data(tmp_path, kind="images")


def test_images_in_parquet(tmp_path):
    images = [Image.new("L", (4, 4), shade) for shade in (10, 90)]
    datasets.Dataset.from_dict({"img": images, "label": [1, 0]}).to_parquet(tmp_path / "a.parquet")
    data = read_data(tmp_path / "a.parquet", kind="images", labels=["0", "1"])
    assert np.stack(data.train[data.inputs[0]]).mean((1, 2, 3)).tolist() == [10, 90]


def own(task, path, *overrides):
    return miniatures.settings("job=train", f"task={task}", f"task.path={path}", *overrides)


def test_examples_from_the_shelf_are_those_in_memory_and_memory_stays_flat(folders, tmp_path):
    def peak(count):
        (tmp_path / "a.csv").write_text(
            format_csv([(f"{n} " + "a fine film " * (n % 60), n % 2) for n in range(count)])
        )
        tracemalloc.start()
        work = Workload(own("text", tmp_path / "a.csv", f"model={folders.roberta}"))
        examples = work.examples(work.rows(evaluation=False))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, work, examples

    peak(20)
    (small, work, examples), (large, *_) = peak(600), peak(6000)
    assert large - small < 60 * 5400  # a row holds 360 bytes
    plain, drawn = work.task.encode(work.rows(evaluation=False)), np.array([5, 599, 0, 77])
    assert (examples.lengths == plain.lengths).all()
    torch.testing.assert_close(examples.collate(drawn), plain.collate(drawn))


def test_images_and_generation_learn(folders, tmp_path):
    quick = "noise=none", "clipping=none", "task.holdout=0.25", "steps=20", "batch_size=12", "optimizer.lr=0.01"
    images = own("images", write_images(tmp_path / "pictures"), f"model={folders.vit}", *quick)
    assert train(images, tmp_path / "vit", tmp_path / "1")["metrics"]["accuracy"] == 1
    for number, header in enumerate([("Prompt", "Response"), ("id", "text")]):
        (tmp_path / "a.csv").write_text(format_csv([(f"x[{n}] and", f"a fine pub {n}") for n in range(24)], header))
        settings = own("generation", tmp_path / "a.csv", f"model={folders.gpt2}", *quick)
        metrics = train(settings, tmp_path / "gpt2", tmp_path / f"state{number}")["metrics"]
        assert metrics["eval_loss"] < metrics["curve"][0]["eval_loss"] / 2 and ("bleu" in metrics) == (number == 0)
    work = Workload(own("generation", tmp_path / "a.csv", f"model={folders.gpt2}"))
    assert work.describe_data()["format"].startswith("'<s>{text}</s>'")


def test_a_run_leaves_nothing_of_the_data(dpbench, folders, tmp_path):
    (tmp_path / "my rows.csv").write_text(format_csv([(f"hunter{n}", ("Good", "Bad")[n % 2]) for n in range(40)]))
    arguments = ["job=train", "task=text", "task.path=my rows.csv", f"model={folders.roberta}", "steps=2"]
    log = start(arguments).communicate()[0]
    (record,) = stored(tmp_path)
    assert "no evaluation" in log and "0:00" not in log
    public = {"parameters", "trainable_parameters", "slow_path", "lr_factor", "processes", "eval_examples", "curve"}
    assert record["metrics"].keys() == public | {"disabled_shortcuts"} and not record["metrics"]["curve"]
    model = transformers.AutoConfig.from_pretrained(tmp_path / "results/local" / record["model_dir"])
    assert model.id2label == {0: "bad", 1: "good"}
    assert "already run" in dpbench(*arguments)[1]

    plain = read_data(tmp_path / "my rows.csv").train.shelf.fingerprint
    (tmp_path / "headless.csv").write_text("hunter1,Good\nhunter2,Bad\n")
    error = dpbench("-m", *arguments, "task.path=headless.csv")[2]
    assert "task.header=false" in error and "hunter" not in error
    left = log.encode() + b"".join(each.read_bytes() for each in tmp_path.glob("results/**/*") if each.is_file())
    assert b"hunter" not in left and plain[:16].encode() not in left
    assert hashlib.sha256(plain.encode()).hexdigest()[:16].encode() not in left
    assert sorted(each.name for each in tmp_path.iterdir()) == ["headless.csv", "my rows.csv", "results"]

    dpbench(*arguments, "privacy.statistics=true")
    assert sum("examples_per_s" in each["metrics"] for each in stored(tmp_path)) == 1
