"""How text becomes token ids: templates, special tokens and truncation."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import miniatures
from dpbench import UsageError
from dpbench.jobs.workload import Workload
from dpbench.settings import TaskSettings
from dpbench.tasks.generation import Generation
from dpbench.tasks.sentences import Infilling, WithHead
from dpbench.tasks.tokenization import restrict_to_embedding, shorten_text, tokenize
from dpbench.tasks.vocabulary import IGNORED

WORDS = ["It", "was", "a", "fine", "film", "great", "pub", "12345", "dull,", "\n", "   ", "x" * 150]
CHATML = (
    "{{ bos_token }}{% for message in messages %}<start>{{ message.role }}\n{{ message.content | trim }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
INST = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def create_tokenizer(kind, chat_template=None):
    """Tokenizes as GPT-2 ("byte-level"), Llama 2 ("sentencepiece") or BERT ("wordpiece") does."""
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<start>", "<end>"]
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=special_tokens, show_progress=False)
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        if kind == "byte-level":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
            backend.decoder = decoders.Metaspace(prepend_scheme="first")
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" ".join([*WORDS[:-3], "xx"])], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )


TOKENIZERS = {
    "gpt2": create_tokenizer("byte-level"),
    "llama": create_tokenizer("sentencepiece"),
    "bert": create_tokenizer("wordpiece"),
    "chatml": create_tokenizer("byte-level", CHATML),
    "inst": create_tokenizer("sentencepiece", INST),
}
# The text before the prompt, between the prompt and the answer, and after the answer.
FORMATS = {
    "gpt2": ("", "</s>", "</s>"),
    "llama": ("<s> ", "\n", "</s>"),
    "chatml": ("<s><start>user\n", "<end>\n<start>assistant\n", "<end>"),
    "inst": ("<s> [INST] ", " [/INST] ", "</s>"),
}


def create_task(tokenizer, seq_len=64, columns=("prompt", "answer"), position_limit=2**30):
    settings = TaskSettings(path="own.csv", columns=list(columns))
    return Generation(settings, tokenizer, len(tokenizer), 1, seq_len, position_limit)


def encode_row(task, **cells):
    """Returns the input ids, and those of them that are labels."""
    batch = task.encode({name: [cell] for name, cell in cells.items()}).collate(np.arange(1))
    labels = batch["labels"][0]
    return batch["input_ids"][0].tolist(), labels[labels != IGNORED].tolist() if labels.ndim else None


def decode_exactly(tokenizer, ids):
    """After a first token, since SentencePiece's decoder drops a leading space."""
    return tokenizer.decode([0, *ids]).removeprefix("<s>")


@pytest.mark.parametrize("name", ["chatml", "inst"])
def test_chat_example_has_the_ids_of_apply_chat_template(name):
    tokenizer = TOKENIZERS[name]
    messages = [{"role": "user", "content": "It was a film"}, {"role": "assistant", "content": "a fine pub"}]
    prompt_ids = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    whole_ids = tokenizer.apply_chat_template(messages, return_dict=False)
    ids, labels = encode_row(create_task(tokenizer), prompt="It was a film", answer="a fine pub")
    assert ids == (whole_ids[:-1] if name == "chatml" else whole_ids)  # ChatML has a newline after the end token
    assert labels == ids[len(prompt_ids) :]


def test_prompt_is_stripped_if_the_chat_template_strips_it():
    task = create_task(TOKENIZERS["chatml"])
    assert encode_row(task, prompt=" a film\n", answer="a") == encode_row(task, prompt="a film", answer="a")


@pytest.mark.parametrize(
    ("name", "expected"), [("gpt2", "</s>a film</s>"), ("llama", "<s>a film</s>"), ("inst", "<s>a film</s>")]
)
def test_plain_text_starts_with_bos_and_ignores_the_chat_template(name, expected):
    ids, labels = encode_row(create_task(TOKENIZERS[name], columns=["text"]), text="a film")
    assert decode_exactly(TOKENIZERS[name], ids).replace("<s> ", "<s>") == expected
    assert labels == ids[1:]


@pytest.mark.parametrize("name", ["gpt2", "llama", "chatml"])
@pytest.mark.parametrize("answer", ["    return a", "return a", "\n a\n"])
def test_answer_keeps_its_whitespace(name, answer):
    _, labels = encode_row(create_task(TOKENIZERS[name]), prompt="a film", answer=answer)
    assert decode_exactly(TOKENIZERS[name], labels) == answer + FORMATS[name][2]


@pytest.mark.parametrize("name", FORMATS)
@given(prompt_count=st.integers(1, 400), answer_count=st.integers(1, 12))
def test_long_prompt_is_truncated_on_the_left_and_the_answer_is_kept(name, prompt_count, answer_count):
    tokenizer, (start, separator, end) = TOKENIZERS[name], FORMATS[name]
    prompt, answer = "It" + " was" * prompt_count + " great", " ".join(["fine"] * answer_count)
    ids, labels = encode_row(create_task(tokenizer, 48), prompt=prompt, answer=answer)
    text = decode_exactly(tokenizer, ids)
    assert decode_exactly(tokenizer, labels).lstrip() == answer + end
    assert text.replace(" ", "").startswith(start.replace(" ", ""))
    assert text.replace(" ", "").endswith(f"great{separator}{answer}{end}".replace(" ", ""))
    assert len(ids) <= 48 and (prompt in text or len(ids) == 48)


def test_answer_longer_than_seq_len_shares_the_length_and_has_no_end_token():
    tokenizer = TOKENIZERS["gpt2"]
    ids, labels = encode_row(create_task(tokenizer, 21), prompt=" was" * 99, answer=" fine" * 99)
    assert tokenizer.decode(ids) == " was" * 10 + "</s>" + " fine" * 10
    assert len(labels) == 10


@pytest.mark.parametrize("name", FORMATS)
def test_special_tokens_in_a_row_stay_text(name):
    tokenizer, task = TOKENIZERS[name], create_task(TOKENIZERS[name], 99)
    ordinary, _ = encode_row(task, prompt="a", answer="a")
    ids, _ = encode_row(task, prompt="a </s><end> a", answer="a <s><start>")
    assert [index for index in ids if index < 6] == [index for index in ordinary if index < 6]
    assert "a </s><end> a" in tokenizer.decode(ids)


def test_evaluation_generates_from_the_end_of_a_long_prompt(monkeypatch):
    tokenizer = TOKENIZERS["chatml"]
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=8, n_layer=1, n_head=1)
    model, calls = transformers.GPT2LMHeadModel(config).eval(), []
    generate = model.generate
    monkeypatch.setattr(model, "generate", lambda **options: calls.append(options) or generate(**options))
    create_task(tokenizer, 64, position_limit=64).describe(model, ["It" + " was" * 400 + " great"])
    (options,) = calls
    text = tokenizer.decode(options["input_ids"][0])
    assert text.startswith("<s><start>user\n was") and text.endswith(" was great<end>\n<start>assistant\n")
    assert options["max_new_tokens"] == 64 - options["input_ids"].shape[1] >= 20
    assert options["eos_token_id"] == tokenizer.convert_tokens_to_ids("<end>")


@pytest.mark.parametrize(
    ("template", "seq_len", "message"),
    [
        ("{{ raise_exception('needs a system turn') }}", 64, "chat template fails"),
        ("{{ messages[0].content }}", 64, "prompt once and then the answer once"),
        (CHATML, 12, "seq_len=12 leaves no room"),
    ],
)
def test_unusable_template_is_refused(template, seq_len, message):
    with pytest.raises(UsageError, match=message):
        create_task(create_tokenizer("byte-level", template), seq_len)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
@given(seed=st.integers(0, 2**16), token_count=st.integers(1, 300), keep_end=st.booleans())
def test_shortened_text_has_the_same_tokens(name, seed, token_count, keep_end):
    text = " ".join(np.random.default_rng(seed).choice(WORDS, 500))
    shortened = shorten_text(TOKENIZERS[name], text, token_count, keep_end)
    actual, expected = tokenize(TOKENIZERS[name], [shortened, text])
    kept = slice(-token_count, None) if keep_end else slice(token_count)
    assert actual[kept] == expected[kept]


@pytest.mark.parametrize("task_class", [Generation, WithHead, Infilling])
def test_huge_row_is_not_tokenized_whole(task_class, monkeypatch):
    tokenizer, lengths = miniatures.tokenizer(), []
    settings = TaskSettings(path="own.csv", columns=["first", "second"], label="label", template="{0}{mask}{1}")
    settings.label_words = ["yes", "no"]
    task = task_class(settings, tokenizer, len(tokenizer), 1, 64)
    expected = encode_row(task, first="a" + " film" * 100, second="a" + " pub" * 100, label=0)
    call = type(tokenizer).__call__

    def record_lengths(self, *columns, **options):
        lengths.extend(len(text) for column in columns for text in column)
        return call(self, *columns, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record_lengths)
    assert encode_row(task, first="a" + " film" * 40_000, second="a" + " pub" * 50_000, label=0) == expected
    assert 0 < sum(lengths) < 20_000


def test_long_first_text_does_not_displace_the_second_in_a_decoder():
    tokenizer = TOKENIZERS["llama"]
    task = WithHead(TaskSettings(columns=["first", "second"], label="label"), tokenizer, len(tokenizer), 1, 16)
    ids, _ = encode_row(task, first="was " * 99, second="a pub", label=0)
    assert len(ids) == 16 and ids[0] == tokenizer.bos_token_id
    assert tokenizer.decode(ids).replace(" \n", "\n").endswith("was\na pub")


def test_infilling_does_not_edit_a_pair_of_own_data():
    tokenizer = miniatures.tokenizer()
    settings = TaskSettings(path="own.csv", columns=["first", "second"], label="label", template="{0}{mask} {1}")
    settings.label_words = ["yes", "no"]
    ids, _ = encode_row(Infilling(settings, tokenizer, len(tokenizer), 1, 64), first="a pub", second="It is", label=0)
    assert tokenizer.decode(ids) == "<s>a pub<mask> It is</s>"


@pytest.mark.parametrize("special", [False, True])
def test_added_token_without_an_embedding_is_read_as_text(tmp_path, special):
    tokenizer = create_tokenizer("byte-level")
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.add_tokens(["<image>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "own.csv").write_text("prompt,answer\n" + "a <image>,<image> film\n" * 4)
    overrides = "job=train", "task=generation", f"task.path={tmp_path / 'own.csv'}", f"model={tmp_path}"
    workload = Workload(miniatures.settings(*overrides))
    batch = workload.examples(workload.rows(evaluation=False)).collate(np.arange(1))
    assert tokenizer.decode(batch["input_ids"][0]) == "a <image></s><image> film</s>"
    assert torch.isfinite(workload.task.loss(workload.load().module, batch)).all()


def test_resumed_run_of_the_first_release_keeps_its_format(folders, tmp_path):
    (tmp_path / "own.csv").write_text("prompt,answer\n" + "a film,great\n" * 4)
    overrides = "job=train", "task=generation", f"task.path={tmp_path / 'own.csv'}", f"model={folders.llama}"
    workload = Workload(miniatures.settings(*overrides), legacy_data=True)
    batch = workload.examples(workload.rows(evaluation=False)).collate(np.arange(1))
    assert workload.reader.decode(batch["input_ids"][0]) == "a film</s>great</s>"


def test_tokenizer_of_another_model_is_refused():
    with pytest.raises(UsageError, match="embeddings for 100"):
        restrict_to_embedding(create_tokenizer("byte-level"), 100)


def test_e2e_ignores_the_chat_template():
    tokenizer = TOKENIZERS["chatml"]
    task = Generation(TaskSettings(columns=["table", "text"]), tokenizer, len(tokenizer), 1, 64)
    batch = task.encode(datasets.Dataset.from_dict({"table": ["name[a]"], "text": ["a pub"]})).collate(np.arange(1))
    assert tokenizer.decode(batch["input_ids"][0]) == " name : a </s> a pub </s>"


@pytest.mark.parametrize(
    ("task", "model", "header", "expected"),
    [
        ("text", "roberta", "Review,Sentiment", (["Review"], "Sentiment", ["no", "yes"], "'<s>{text}</s>', with")),
        ("generation", "llama", "Prompt,Answer", (["Prompt", "Answer"], None, [], r"'<s>{prompt}\n{answer}</s>'")),
        ("sst2", "roberta", None, (["sentence"], "label", ["0", "1"], "'<s>{0} It was<mask>.</s>'")),
        ("digits", "vit", None, (["img"], "label", list("0123456789"), "RGB images of 16 x 16 pixels")),
    ],
)
def test_describe_data_names_the_columns_and_the_format(folders, tmp_path, task, model, header, expected):
    overrides = ["job=train", f"task={task}", f"model={getattr(folders, model)}"]
    if header:
        rows = [f"private {index},{('yes', 'no')[index % 2]}" for index in range(24)]
        (tmp_path / "own.csv").write_text("\n".join([header, *rows]))
        overrides.append(f"task.path={tmp_path / 'own.csv'}")
    description = Workload(miniatures.settings(*overrides)).describe_data()
    assert [description[key] for key in ("columns", "label_column", "labels")] == list(expected[:3])
    assert description["format"].startswith(expected[3]) and "private" not in repr(description)
