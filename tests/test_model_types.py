"""A sample of transformers' language model types, each through job=train: it trains, or is refused in one line."""

import pytest
import torch

import dpbench
import miniatures
from dpbench.jobs.train import train
from dpbench.tasks import generation
from small_configs import create_model, save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TASKS = {
    "generation": ["task=generation"],
    "classification": ["task=text"],
    "infilling": ["task=text", "task.head=false", "task.template='{0} It was{mask}.'", "task.label_words=[yes,no]"],
}
TRAINED = [
    ("opt", "CausalLM", "generation"),  # never calls its base model
    ("gemma3", "ImageTextToText", "generation"),  # these three have a nested text_config
    ("llama4", "ImageTextToText", "generation"),
    ("qwen3_5", "ImageTextToText", "generation"),
    ("gemma2", "CausalLM", "generation"),  # caps its logits
    ("mixtral", "CausalLM", "generation"),
    ("rwkv", "CausalLM", "generation"),
    ("recurrent_gemma", "CausalLM", "generation"),  # generates only without a cache
    ("mpt", "CausalLM", "generation"),  # names its length limit max_seq_len
    ("bart", "CausalLM", "generation"),
    ("roberta", "CausalLM", "generation"),  # an encoder type with is_decoder=True
    ("gemma3", "ImageTextToText", "classification"),
    ("gpt_neox", "CausalLM", "classification"),
    ("camembert", "MaskedLM", "classification"),
    ("fnet", "MaskedLM", "classification"),  # has no attention mask
    ("longformer", "MaskedLM", "infilling"),
    ("mobilebert", "MaskedLM", "infilling"),
    ("deberta-v2", "MaskedLM", "infilling"),
]
REFUSED = [
    ("xlnet", "CausalLM", "generation", "is not causal"),
    ("prophetnet", "CausalLM", "generation", "cannot run on a sequence of 38 tokens .*; lower seq_len"),
    ("mllama", "ImageTextToText", "generation", "auto classes cannot load"),
    ("mamba", "CausalLM", "classification", "no classification head"),
    ("ibert", "MaskedLM", "classification", "writes into"),
    ("bart", "MaskedLM", "infilling", "no task here fits"),
]


def run_training(directory, model, task):
    """Trains for one step on rows that are shorter and longer than the model's position limit."""
    header = "prompt,answer" if task == "generation" else "text,label"
    rows = [f"{'a film ' * (1 + 30 * (index % 3))}{index},{('yes', 'no')[index % 2]}" for index in range(24)]
    (directory / "train.csv").write_text("\n".join([header, *rows]))
    (directory / "eval.csv").write_text(f"{header}\nIt was,yes\n")
    settings = miniatures.settings(
        "job=train",
        *TASKS[task],
        f"task.path={directory / 'train.csv'}",
        f"task.eval_path={directory / 'eval.csv'}",
        f"model={save_checkpoint(model, directory / 'base')}",
        "steps=1",
        "batch_size=24",
        "noise=none",
    )
    return train(settings, directory / "model", directory / "state.pt")


@pytest.mark.parametrize(("model_type", "auto_name", "task"), TRAINED)
def test_model_type_trains_and_reloads(tmp_path, monkeypatch, model_type, auto_name, task):
    monkeypatch.setattr(generation, "MOST_NEW_TOKENS", 2)
    stock = create_model(model_type, auto_name).eval()
    first_score = run_training(tmp_path, stock, task)["metrics"]["curve"][0]
    change = dpbench.load(tmp_path / "model").get_input_embeddings().weight - stock.get_input_embeddings().weight
    assert 1e-4 < change.abs().max() < 3e-3  # AdamW's first step moves a weight by at most the learning rate
    if task == "generation":
        tokenizer = miniatures.tokenizer()
        prompt, answer = (tokenizer.encode(text, add_special_tokens=False) for text in ("<s>It was\n", "yes</s>"))
        logits = stock(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).item()
        assert first_score["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("model_type", "auto_name", "task", "message"), REFUSED)
def test_model_type_is_refused_in_one_line(tmp_path, model_type, auto_name, task, message):
    with pytest.raises(dpbench.UsageError, match=message) as refusal:
        run_training(tmp_path, create_model(model_type, auto_name), task)
    assert "\n" not in str(refusal.value) and not (tmp_path / "state.pt").exists()
