"""The catalogue, the tunings, and what `job=train` saves."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import dpbench
import miniatures
from dpbench.cli.commands import options
from dpbench.jobs import train as train_job
from dpbench.jobs.workload import Workload
from dpbench.models.loading import Head, build
from dpbench.models.saving import save

# DP-BiTFiT's Table 1: millions of parameters, and the percentage that are biases. For the convolutional networks
# it takes the first with ImageNet's head and the second with a head of ten classes.
PUBLISHED = {
    "gpt2": (124, 0.082),
    "gpt2-medium": (355, 0.076),
    "gpt2-large": (774, 0.066),
    "roberta-base": (125, 0.083),
    "roberta-large": (355, 0.077),
    "vit-small": (21.7, 0.238),
    "vit-base": (85.8, 0.120),
    "vit-large": (303, 0.090),
    "resnet18": (11.7, 0.043),
    "resnet50": (25.6, 0.113),
    "vgg16": (138, 0.009),
}
OTHERS = {"gpt2-xl": 1558, "distilgpt2": 81.9, "bert-base": 109.5, "bert-large": 335, "distilroberta": 82.1}
OTHERS |= {
    "gpt2-tiny": 1.314,
    "llama": 134.5,
    "llama2-7b": 6738,
    "resnet34": 21.8,
    "resnet101": 44.5,
    "resnet152": 60.2,
    "convnet": 0.307498,
    "gpt2-small": 124,
}


@pytest.mark.parametrize("name", options("model"))
def test_built_in_shapes_have_the_published_sizes(name):
    work = Workload(miniatures.settings(f"model={name}"))

    def count(head, ending=""):
        with torch.device("meta"):
            module = build(work.settings.model, work.config, head).module
        return sum(each.numel() for key, each in module.named_parameters() if key.endswith(ending))

    head = Head("image classes", 1000, 224) if work.settings.model.library == "torchvision" else work.head
    millions, percent = PUBLISHED.get(name) or (OTHERS[name], None)
    assert count(head) / 1e6 == pytest.approx(millions, rel=0.005)
    if percent:
        assert 100 * count(work.head, "bias") / count(work.head) == pytest.approx(percent, abs=0.001)


def trainable(folders, model, *overrides):
    module = Workload(miniatures.settings(f"model={getattr(folders, model)}", *overrides)).load().module
    return {name for name, parameter in module.named_parameters() if parameter.requires_grad}


def test_the_groups_of_biases_partition_them(folders):
    groups = {
        group: trainable(folders, "gpt2", "mech=bitfit", f"tuning.biases=[{group}]")
        for group in ("attention", "mlp", "norm")
    }
    assert [len(names) for names in groups.values()] == [4, 4, 5]
    assert all(".attn." in name for name in groups["attention"])
    assert set().union(*groups.values()) == {name for name in trainable(folders, "gpt2") if name.endswith(".bias")}


def test_a_bias_free_model_gets_zero_biases(folders):
    assert len(trainable(folders, "llama", "mech=bitfit")) == 2 * 7


def test_a_combination_trains_the_union(folders):
    both, biases, lora = (trainable(folders, "gpt2", f"tuning={each}") for each in ("bitfit+lora", "bitfit", "lora"))
    assert {name.replace(".base_layer", "") for name in both} == biases | lora


@pytest.mark.parametrize("tuning", ["bitfit-add", "lora", "adapter", "compacter", "last-layer"])
def test_tuning_starts_from_the_pretrained_function(folders, tuning):
    work = Workload(miniatures.settings(f"model={folders.llama}", f"tuning={tuning}", "model.pretrained=true"))
    ids = torch.randint(99, (2, 5))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folders.llama)(ids).logits
    torch.testing.assert_close(work.load().module.eval()(ids).logits, expected)


def run(folders, tmp_path, monkeypatch, model, *overrides):
    """Trains, and returns the result, the workload, and the model's weights and losses just before it was saved."""
    source = getattr(folders, model, model)
    settings = miniatures.settings(
        "job=train", f"model={source}", f"data_dir={folders.data}", "batch_size=32", "task.eval_examples=4", *overrides
    )
    work, seen = Workload(settings), {}
    batch = work.task.invent([5, 8], np.random.default_rng(0)).collate(np.arange(2))

    def spy(network, *args):
        seen["weights"] = {name: each.detach().clone() for name, each in network.module.named_parameters()}
        seen["losses"] = work.task.loss(network.module.eval(), batch).detach()
        return save(network, *args)

    monkeypatch.setattr(train_job, "save", spy)
    return train_job.train(settings, tmp_path / "model", tmp_path / "state.pt"), work, batch, seen


@pytest.mark.parametrize(
    ("model", "task", "tuning", "loader"),
    [
        ("roberta", "sst2", "full", "transformers"),
        ("roberta", "qnli", "bitfit", "transformers"),
        ("roberta", "qqp", "last-layer", "transformers"),
        ("roberta", "mnli", "bitfit+lora", "peft"),
        ("roberta", "sst2", "adapter", "dpbench"),
        ("bert", "mnli task.head=true", "lora", "peft"),
        ("gpt2", "e2e", "lora", "peft"),
        ("gpt2", "qnli", "lora", "peft"),
        ("gpt2", "e2e", "last-layer", "transformers"),
        ("gpt2", "e2e", "compacter+lora", "dpbench"),
        ("llama", "e2e", "bitfit", "transformers"),
        ("llama", "e2e", "bitfit+lora", "transformers"),
        ("mistral", "e2e", "bitfit+lora", "dpbench"),
        ("qwen3", "e2e", "bitfit", "dpbench"),
        ("vit", "cifar100", "lora", "peft"),
        ("vit", "cifar10 image_size=24", "adapter", "dpbench"),
        ("convnet", "cifar10", "lora", "dpbench"),
        ("resnet18", "cifar10 image_size=16 model.pretrained=false", "bitfit-add", "dpbench"),
    ],
)
def test_only_the_tuned_parameters_move_and_the_saved_model_is_the_trained_one(
    folders, tmp_path, monkeypatch, model, task, tuning, loader
):
    overrides = [*f"task={task}".split(), f"tuning={tuning}", "steps=2", "optimizer.lr=0.05"]
    result, work, batch, seen = run(folders, tmp_path, monkeypatch, model, *overrides)
    start = work.load().module
    for name, parameter in start.named_parameters():
        assert torch.equal(parameter, seen["weights"][name]) != parameter.requires_grad, name
    assert not torch.allclose(work.task.loss(start.eval(), batch), seen["losses"], atol=1e-3)

    assert result["model_loader"] == loader
    torch.manual_seed(1)
    loaded = dpbench.load(tmp_path / "model")
    loaded = loaded.get_base_model() if isinstance(loaded, peft.PeftModel) else loaded
    torch.testing.assert_close(work.task.loss(loaded, batch), seen["losses"], rtol=1e-4, atol=1e-4)
    assert json.loads((tmp_path / "model" / "dpbench.json").read_text())["privacy"] == result["privacy"]


def test_lora_and_adapters_on_one_layer_are_refused():
    with pytest.raises(dpbench.UsageError, match="same layers"):
        Workload(miniatures.settings("model=convnet", "tuning=adapter+lora")).load()


def test_two_phases_share_one_budget(folders, tmp_path, monkeypatch):
    trained, step = [], dpbench.Trainer.step

    def counting(trainer):
        before = [each.clone() for each in trainer.clipper.model.parameters()]
        step(trainer)
        trained.append(sum(not torch.equal(*pair) for pair in zip(before, trainer.clipper.model.parameters())))

    monkeypatch.setattr(dpbench.Trainer, "step", counting)
    result, *_ = run(
        folders, tmp_path, monkeypatch, "gpt2", "task=e2e", "tuning=two-phase", "steps=6", "privacy.epsilon=4"
    )
    assert trained == [28, 28, 13, 13, 13, 13]
    whole = dpbench.plan(examples=96, batch_size=32, steps=6, delta=8e-6, epsilon=4)
    assert result["privacy"] == whole.spent(6) | {"unit": "example"}
    assert 3.99 < result["privacy"]["epsilon"] <= 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_generation_learns(folders, tmp_path, monkeypatch, precision):
    overrides = ["task=e2e", "steps=60", "optimizer.lr=0.02", "privacy.noise_multiplier=0.05", f"precision={precision}"]
    metrics = run(folders, tmp_path, monkeypatch, "gpt2", *overrides)[0]["metrics"]
    assert metrics["perplexity"] < 5 < 300 < metrics["curve"][0]["perplexity"]
    assert metrics["rouge_l"] > 0.4


@pytest.mark.parametrize("dropout", [True, False])
def test_dropout_can_be_taken_out(folders, dropout):
    workload = Workload(miniatures.settings(f"model={folders.roberta}", f"model.dropout={dropout}"))
    model, ids = workload.load().module, torch.arange(5, 13)[None]
    assert model.training and torch.equal(model(ids).logits, model(ids).logits) != dropout
