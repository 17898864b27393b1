"""Every method against the loop, for every tuning, on the models and losses that the jobs use."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import miniatures
from dpbench.jobs.workload import Workload
from dpbench.models.tuning import tune
from reference import METHODS, assert_exact, clipped_sum

TUNINGS = ["full", "bitfit", "bitfit-add", "lora", "adapter", "compacter", "last-layer", "bitfit+lora"]
TASKS = {"gpt2": "e2e", "roberta": "sst2", "llama": "e2e", "vit": "cifar10", "resnet": "cifar10"}
LENGTHS = [4, 9, 2, 6]


def prepared(folders, name, tuning, *overrides):
    source = "resnet18" if name == "resnet" else getattr(folders, name)
    chosen = miniatures.settings(
        "job=train", f"model={source}", f"tuning={tuning}", "tuning.rank=4", "image_size=16", *overrides
    )
    workload = Workload(chosen)
    if name == "resnet":
        network = miniatures.resnet()
        tune(network, chosen.tuning)
    else:
        network = workload.load()
    model = network.module.eval()
    with torch.no_grad():  # adapters start at zero, which would hide half of their gradients
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    examples = workload.task.invent(LENGTHS, np.random.default_rng(0))
    singles = [examples.collate(np.array([index])) for index in range(len(LENGTHS))]
    return model, workload.task.loss, examples.collate(np.arange(len(LENGTHS))), singles


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("name", TASKS)
def test_every_method_matches_unpadded_single_examples(folders, name, tuning):
    model, loss_fn, batch, singles = prepared(folders, name, tuning, f"task={TASKS[name]}")
    for method in METHODS:
        assert_exact(model, loss_fn, batch, method, singles, tolerance=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "roberta", "bert", "llama"])
@pytest.mark.parametrize("tuning", ["full", "bitfit+lora"])
def test_classification_heads(folders, name, tuning):
    model, loss_fn, batch, singles = prepared(folders, name, tuning, "task=sst2", "task.head=true")
    for method in METHODS:
        assert_exact(model, loss_fn, batch, method, singles, tolerance=2e-4)


def test_vit_at_another_resolution(folders):
    model, loss_fn, batch, singles = prepared(folders, "vit", "full", "task=cifar10", "image_size=24")
    assert_exact(model, loss_fn, batch, "auto", singles, tolerance=2e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", TASKS)
def test_bf16_matches_fp32_within_rounding(folders, name, method):
    model, loss_fn, batch, _ = prepared(folders, name, "full", f"task={TASKS[name]}")
    expected, expected_norms = clipped_sum(model, loss_fn, batch, 0.01, method)
    with torch.autocast("cpu", torch.bfloat16):
        found, norms = clipped_sum(model, loss_fn, batch, 0.01, method)
    assert norms.dtype == found.dtype == torch.float32
    torch.testing.assert_close(norms, expected_norms, rtol=0.05, atol=0)
    assert 0 < (found - expected).norm() < 0.2 * expected.norm()


def users_loss(model, batch):
    """As a user would write it, with the model's whole logits and its own mask and position handling."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
    mask = batch["attention_mask"][:, 1:]
    return (losses * mask).sum(1) / mask.sum(1)


def square_batch():
    """As many examples as positions, so that no axis can be told by its size."""
    mask = (torch.arange(5) < torch.tensor([5, 2, 4, 5, 3])[:, None]).long()
    return {"input_ids": torch.randint(5, 12, (5, 5)), "attention_mask": mask}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["gpt2", "roberta", "bert", "llama"])
def test_unedited_language_models_with_tied_weights(folders, name, attention):
    auto = getattr(transformers, f"AutoModelFor{miniatures.AUTO[name]}")
    model = auto.from_pretrained(getattr(folders, name), attn_implementation=attention)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for method in METHODS:
        assert_exact(model, users_loss, square_batch(), method, tolerance=2e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_gradient_checkpointing(folders, method, reentrant):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders.llama).train()
    batch = square_batch()
    expected, _ = clipped_sum(model, users_loss, batch, 0.1)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    found, _ = clipped_sum(model, users_loss, batch, 0.1, method, slow=reentrant)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
