import math
from itertools import combinations, pairwise

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dpbench
import miniatures
from dpbench.clipping.gradients import Rows
from dpbench.jobs.workload import Workload
from dpbench.tasks.data import fingerprint, read_rows
from dpbench.tasks.examples import MicroBatcher, cut
from dpbench.tasks.generation import Continuations, linearise
from dpbench.tasks.images import shift_and_flip
from dpbench.tasks.scores import bleu, cider, longest_common, rouge_l
from dpbench.tasks.vocabulary import mean_token_loss
from reference import METHODS, assert_exact

BATCHER = MicroBatcher(torch.device("cpu"), 40)


def workload(folders, model, task, *overrides):
    return Workload(miniatures.settings("job=train", f"model={getattr(folders, model)}", f"task={task}", *overrides))


def encoded(work, **columns):
    examples = work.task.encode(datasets.Dataset.from_dict(columns))
    return examples.collate(np.arange(len(examples.lengths)))


def test_token_losses_and_their_gradient_are_cross_entropys():
    logits = 30 * torch.randn(3, 3, 7, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([[5, -100, -100], [-100] * 3, [1, 1, 6]])
    expected = F.cross_entropy(logits.mT, labels, reduction="none").sum(1) / torch.tensor([1, 1, 3])
    found, weights = mean_token_loss(logits.clone(), labels), torch.rand(3, dtype=torch.float64)
    assert found[1] == 0
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, logits) for each in (found, expected)))


def test_each_example_is_averaged_over_its_own_tokens(folders):
    work = workload(folders, "gpt2", "e2e")
    model, ids = work.load().module.eval(), [[7, 8], list(range(10, 30)), [9, 9, 9]]
    examples = Continuations(ids, [1, 4, 3], 0)  # the last is all prompt
    expected = [
        model(torch.tensor([row]), labels=torch.tensor([[-100] * prompt + row[prompt:]])).loss
        for row, prompt in zip(ids, [1, 4])
    ]
    batch = examples.collate(np.arange(3))
    torch.testing.assert_close(work.task.loss(model, batch), torch.stack([*expected, torch.tensor(0.0)]))
    assert_exact(model, work.task.loss, batch, "auto", tolerance=2e-4)
    with torch.no_grad():
        perplexity = work.task.evaluate(model, examples, BATCHER)["perplexity"]
        assert perplexity == pytest.approx(math.exp((expected[0] + 16 * expected[1]) / 17), rel=1e-4)


@pytest.mark.parametrize("name", ["roberta", "bert"])
def test_infilling_reads_the_models_own_logits_at_the_mask(folders, name):
    work = workload(folders, name, "sst2")
    model = work.load().module.eval()
    torch.nn.init.normal_(model.get_output_embeddings().bias)
    batch = encoded(work, sentence=["a fine <mask> film", ""], label=[1, 0])
    masks = batch["input_ids"] == work.reader.mask_token_id
    assert masks.sum(1).tolist() == [1, 1]  # the one that the user wrote stays text
    words = [work.reader.convert_tokens_to_ids(word) for word in ("Ġterrible", "Ġgreat")]
    expected = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[masks][:, words]
    torch.testing.assert_close(work.task.logits(model, batch), expected)


@pytest.mark.parametrize(
    ("task", "columns", "text", "words"),
    [
        ("sst2", ["sentence"], "<s>Is it? It was<mask>.</s>", " terrible great"),
        ("qnli", ["question", "sentence"], "<s>Is it?<mask>, it is.</s>", " yes no"),
        ("qqp", ["question1", "question2"], "<s>Is it<mask>, it is.</s>", " no yes"),
        ("mnli", ["premise", "hypothesis"], "<s>Is it?<mask>, it is.</s>", " yes maybe no"),
    ],
)
def test_templates(folders, task, columns, text, words):
    work = workload(folders, "roberta", task)
    batch = encoded(work, **dict(zip(columns, (["Is it? "], [" It is."]))), label=[0])
    assert work.reader.decode(batch["input_ids"][0]) == text
    assert work.reader.decode(work.task.words) == words


def test_long_text_is_cut_and_keeps_its_row_and_its_mask(folders):
    work = workload(folders, "roberta", "qnli", "seq_len=20")
    batch = encoded(work, question=["why " * 99], sentence=["so " * 99], label=[0])
    assert batch["input_ids"].shape == (1, 20)
    assert batch["input_ids"][0, batch["position"]] == work.reader.mask_token_id
    work = workload(folders, "gpt2", "e2e", "seq_len=20")
    batch = encoded(work, meaning_representation=["name[Aromi]", "x" * 99], human_reference=["so " * 99] * 2)
    assert batch["input_ids"].shape == (2, 20)


def test_e2e_format(folders):
    table = "name[Blue Spice], eatType[coffee shop], area[city centre]"
    assert linearise(table) == "name : Blue Spice | Type : coffee shop | area : city centre"
    work = workload(folders, "gpt2", "e2e")
    batch = encoded(work, meaning_representation=["name[Aromi]"], human_reference=["A pub."])
    assert work.reader.decode(batch["input_ids"][0]) == " name : Aromi </s> A pub. </s>"
    assert work.reader.decode(batch["labels"][0]) == " A pub. </s>"


def test_beam_search_gives_each_table_what_it_gets_alone(folders):
    work = workload(folders, "gpt2", "e2e")
    model, tables = work.load().module.eval(), ["name[Aromi], eatType[pub]", "name[Zizzi]", "name[Cocum], eatType[pub]"]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    outputs = work.task.describe(model, tables)
    assert outputs == [work.task.describe(model, [table])[0] for table in tables]
    assert len(set(outputs)) == 3


def test_scores_by_hand():
    # 5 of 6 words, 3 of 5 pairs, 2 of 4 triples and 1 of 3 quadruples are in a reference; the second text is whole.
    references = [["A b c d x f", "q"], ["one two three four"]]
    outputs = ["a b c d e f", "one two three four"]
    assert bleu(outputs, references) == pytest.approx((9 / 10 * 6 / 8 * 4 / 6 * 2 / 4) ** 0.25)
    assert rouge_l(["a b c d."], [["a c", "b c d x y z"]]) == pytest.approx(2.44 * 0.75 / (1 + 1.44 * 0.75))
    assert rouge_l([""], [["a"]]) == 0


@given(st.lists(st.sampled_from("abc"), max_size=6), st.lists(st.sampled_from("abc"), max_size=6))
def test_longest_common_subsequence_by_brute_force(first, second):
    shared = [size for size in range(7) if set(combinations(first, size)) & set(combinations(second, size))]
    assert longest_common(first, second) == max(shared)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 80), st.integers(0, 20))
def test_the_cut_is_the_cheapest_by_brute_force(lengths, budget, overhead):
    lengths = sorted(lengths)

    def cost(runs):
        fits = all(len(run) == 1 or len(run) * max(run) <= budget for run in runs)
        return sum(len(run) * max(run) + overhead for run in runs) if fits else math.inf

    cuts = [(0, *at, None) for size in range(len(lengths)) for at in combinations(range(1, len(lengths)), size)]
    best = min(cost([lengths[start:end] for start, end in pairwise(at)]) for at in cuts)
    assert cost([lengths[run] for run in cut(np.array(lengths), budget, overhead)]) == best


def test_images_are_scaled_as_the_models_processor_does(folders):
    work = workload(folders, "vit", "cifar10", "image_size=16")
    rows = read_rows(work.settings.task, str(folders.data), evaluation=True)
    model = work.load().module.eval()
    expected = model(**work.reader(rows["img"][:3], return_tensors="pt")).logits
    found = work.task.logits(model, work.task.encode(rows).collate(np.arange(3)))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_an_example_counts_once_however_many_views_it_has(folders, method, monkeypatch):
    work = Workload(miniatures.settings("model=convnet", "image_size=8", "task.augmentations=3"))
    model, batch = work.load().module, work.task.invent([1] * 4, np.random.default_rng(0)).collate(np.arange(4))
    assert not torch.equal(work.task.loss(model, batch), work.task.loss(model, batch))
    views = torch.rand(3, 3)  # the same three for every example, so that the loop can repeat them
    monkeypatch.setattr(torch, "rand", lambda count, *_, **__: views.repeat(count // 3, 1))
    assert_exact(model, work.task.loss, batch, method, tolerance=2e-4)


def test_views_are_mirrored_and_shifted_by_whole_pixels():
    image = torch.arange(256.0).view(1, 1, 16, 16)
    centres = shift_and_flip(image.expand(3000, -1, -1, -1))[:, 0, 7:9, 7:9].flatten(1).unique(dim=0).tolist()
    windows = [image[0, 0, row : row + 2, column : column + 2] for row in range(5, 10) for column in range(5, 10)]
    assert centres == sorted(each.flatten().tolist() for window in windows for each in (window, window.flip(1)))


def test_the_digits_are_split_without_overlap():
    task = miniatures.settings("job=train").task
    assert [len(read_rows(task, None, evaluation)) for evaluation in (False, True)] == [1437, 360]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (None, r"train\.parquet is missing; fetch it from the hub's nyu-mll/glue"),
        (b"sentence,label", "cannot read .*train.parquet"),
        ({"text": ["a"], "label": [0]}, r"no column 'sentence', only \['text', 'label'\]"),
        ({"sentence": ["a", None], "label": [0, 1]}, "row 1 .* has no 'sentence'"),
        ({"sentence": ["a", "b"], "label": [0, -1]}, "row 1 .* has label -1; use 0 to 1"),
        ({"sentence": [], "label": []}, "no rows"),
    ],
)
def test_bad_data_is_named(tmp_path, columns, message):
    file = tmp_path / "sst2" / "train.parquet"
    file.parent.mkdir()
    if isinstance(columns, bytes):
        file.write_bytes(columns)
    elif columns:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(columns), file)
    with pytest.raises(dpbench.UsageError, match=message):
        read_rows(miniatures.settings("task=sst2").task, str(tmp_path), evaluation=False)


def test_the_fingerprint_follows_every_value():
    tables = [{"a": ["x", "y"], "b": [0, 1]}, {"a": ["x", "z"], "b": [0, 1]}, {"a": ["x", "y"], "b": [0, 0]}]
    prints = [fingerprint(datasets.Dataset.from_dict(table)) for table in (*tables, tables[0])]
    assert len(set(prints)) == 3 and prints[0] == prints[3]


@pytest.mark.parametrize("name", ["roberta", "bert"])
def test_infilling_never_holds_a_table_of_words_for_each_example(folders, name, monkeypatch):
    work = workload(folders, name, "sst2")
    model, batch = work.load().module.double().eval(), encoded(work, sentence=["great", "a film", ""], label=[1, 0, 1])
    original, tables = Rows.dense, []
    monkeypatch.setattr(Rows, "dense", lambda rows: tables.append(rows.rows) or original(rows))
    assert_exact(model, work.task.loss, batch, "auto")
    assert miniatures.VOCABULARY not in tables


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("It's 'cheap', isn't it?", "it 's cheap is n't it"),
        ("A 5-star pub for £20-25.", "a 5-star pub for £ 20-25"),
    ],
)
def test_rouge_l_scores_penn_treebank_tokens(text, tokens):
    count = len(tokens.split())
    assert rouge_l([text], [[tokens]]) == 1
    assert rouge_l([text], [[tokens + " x" * count]]) == pytest.approx(2.44 * 0.5 / (0.5 + 1.44))
    assert rouge_l([text], [[tokens.split()[1]]]) == pytest.approx(2.44 / count / (1 + 1.44 / count))


def test_cider_by_hand():
    references = [["a b c d"], ["e f g h", "e f x y z w"]]
    assert cider(["a b c d", ""], references) == pytest.approx(10 / 2)
    # Every n-gram is in one table of two, so all weigh the same, and the cosine counts the shared ones.
    partly = (2 / math.sqrt(4 * 6) + 1 / math.sqrt(3 * 5)) / 4 * math.exp(-(2**2) / 72)
    assert cider(["", "e f g h"], references) == pytest.approx(10 * (1 + partly) / 2 / 2)
    assert cider(["a", "a"], [["a"], ["a"]]) == 0  # what every table has tells nothing
    assert cider(["a a a", ""], [["a b c"], ["d"]]) == pytest.approx(
        10 / (3 * math.sqrt(3)) / 4 / 2
    )  # repeats are clipped


def test_attributes_are_each_a_yes_or_no(tmp_path):
    (tmp_path / "celeba").mkdir()
    faces = [Image.new("RGB", (9, 11), (shade,) * 3) for shade in (0, 90, 250)]
    for split in ("train", "test"):
        rows = {"image": faces, "Bald": [True, False, True], "Young": [-1, 1, 1], "Age": [3, 4, 5]}
        datasets.Dataset.from_dict(rows).to_parquet(tmp_path / "celeba" / f"{split}.parquet")
    common = "job=train", "task=celeba", "model=convnet", "image_size=8", f"data_dir={tmp_path}"
    work = Workload(miniatures.settings(*common, "task.attributes=[Bald,Young]"))
    model, examples = work.load().module.double(), work.examples(work.rows(evaluation=True))
    batch, truth = examples.collate(np.arange(3)), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    logits = work.task.logits(model, batch).float()
    scores = work.task.evaluate(model, examples, BATCHER)
    assert scores["eval_loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, truth).item())
    assert scores["accuracy"] == pytest.approx((logits.sigmoid().round() == truth).float().mean().item())
    assert_exact(model, work.task.loss, batch, "auto", tolerance=1e-5)
    with pytest.raises(dpbench.UsageError, match=r"'Age' .* is no attribute"):
        Workload(miniatures.settings(*common, "task.attributes=[Age]")).rows(evaluation=False)


def test_the_random_control_trains_as_many_biases_from_anywhere(folders):
    def trained(*overrides):
        model = workload(folders, "bert", "sst2", "mech=bitfit", "tuning.biases=attention", *overrides).load().module
        return {name: each.numel() for name, each in model.named_parameters() if each.requires_grad}

    own, first, second = trained(), *(trained("tuning.random_control=true", f"seed={seed}") for seed in (0, 1))
    assert len({*map(frozenset, (own, first, second))}) == 3 and all(name.endswith("bias") for name in first)
    assert sum(own.values()) - 16 < sum(first.values()) <= sum(own.values())
