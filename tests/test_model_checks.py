"""What is checked before training: the model's settings, its weights, its length limit and the loss's shortcuts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import miniatures
from dpbench import UsageError
from dpbench.clipping.unclipped import Unclipped
from dpbench.jobs.bench import Bench
from dpbench.jobs.workload import Workload
from dpbench.tasks.vocabulary import IGNORED
from dpbench.training.shortcut_check import disable_inexact_shortcuts
from small_configs import POSITION_COUNT, create_model, save_checkpoint


def create_workload(source, *overrides):
    return Workload(miniatures.settings("job=train", f"model={source}", *overrides))


def create_batch(task, lengths=(5, 9)):
    return task.invent(list(lengths), np.random.default_rng(0)).collate(np.arange(len(lengths)))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("mech", ["full", "nonprivate"])
@pytest.mark.parametrize("model_type", ["esm", "mobilebert"])
def test_infilling_logits_equal_the_forward_pass(tmp_path, model_type, mech):
    stock = create_model(model_type, "MaskedLM").eval()
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            parameter.add_(0.3 * name.endswith("bias") * torch.randn_like(parameter))
    workload = create_workload(save_checkpoint(stock, tmp_path), "task=sst2", f"mech={mech}")
    model, batch = workload.load().module.eval(), create_batch(workload.task)
    logits = stock(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = logits[torch.arange(2), batch["position"]][:, workload.task.words]
    torch.testing.assert_close(workload.task.logits(model, batch), expected)
    assert "label_words" in workload.check(Unclipped(model))["disabled_shortcuts"]


def test_speed_job_disables_shortcuts_too(folders, tmp_path):
    source = save_checkpoint(create_model("esm", "MaskedLM"), tmp_path)
    bench = Bench(miniatures.settings(f"model={source}", "task=sst2", f"data_dir={folders.data}"))
    assert bench.workload.check(bench.summer)["disabled_shortcuts"] == ["label_words"]


@pytest.mark.parametrize(("name", "task"), [("gpt2", "e2e"), ("llama", "e2e"), ("roberta", "sst2"), ("vit", "digits")])
def test_exact_shortcuts_stay_enabled_and_the_check_changes_no_weight(folders, name, task):
    workload = create_workload(getattr(folders, name), f"task={task}", f"data_dir={folders.data}")
    expected, model = workload.build().module.state_dict(), workload.load().module
    assert workload.check(Unclipped(model)) == {"disabled_shortcuts": []}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def add_position_bias(model):
    """Zero at the start, so that the losses alone would not show that it is skipped."""
    model.position_bias = torch.nn.Parameter(torch.zeros(64, miniatures.VOCABULARY))

    def add_bias(module, args, output):
        output.logits = output.logits + model.position_bias[: output.logits.shape[1]]

    model.register_forward_hook(add_bias)


def require_attention_mask(model):
    model.register_forward_pre_hook(
        lambda _, args, kwargs: kwargs["attention_mask"].tolist() and None, with_kwargs=True
    )


def bound_logits(model):
    """The backward pass of tanh needs its output, which the in-place loss overwrites."""
    model.lm_head.register_forward_hook(lambda module, args, output: output.tanh())


@pytest.mark.parametrize(
    ("modify", "shortcut"),
    [
        (add_position_bias, "labelled_positions"),
        (require_attention_mask, "no_attention_mask"),
        (bound_logits, "in_place_loss"),
    ],
)
def test_only_the_inexact_generation_shortcut_is_disabled(folders, modify, shortcut):
    task = create_workload(folders.gpt2, "task=e2e").task
    model = transformers.AutoModelForCausalLM.from_pretrained(folders.gpt2).eval()
    modify(model)
    rows = {"meaning_representation": ["name[Aromi]"] * 2, "human_reference": ["a pub", "Aromi is a fine pub"]}
    batch = task.encode(rows).collate(np.arange(2))
    assert disable_inexact_shortcuts(model, task.loss, batch, task.shortcuts) == [shortcut]
    for ids, labels, loss in zip(batch["input_ids"], batch["labels"], task.loss(model, batch)):
        labels, start = labels[labels != IGNORED], int(batch["positions"][0, 0])
        logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None]).logits[0]
        torch.testing.assert_close(loss, F.cross_entropy(logits[start : start + len(labels)], labels))


def test_zero_initialized_layer_does_not_hide_a_skipped_term(folders):
    """Two zero matrices in a row give neither a value nor a gradient until one of them moves."""
    task = create_workload(folders.vit, "task=digits").task
    model = transformers.AutoModelForImageClassification.from_pretrained(
        folders.vit, num_labels=10, ignore_mismatched_sizes=True
    )
    model.first, model.second = (torch.nn.Parameter(torch.zeros(16, 16)) for _ in range(2))

    def mix_positions(module, args):
        return args[0] + 1e3 * args[0].mean(1, keepdim=True) @ model.first @ model.second

    model.vit.layernorm.register_forward_pre_hook(mix_positions)
    assert disable_inexact_shortcuts(model, task.loss, create_batch(task), task.shortcuts) == ["last_mlp"]
    assert not model.first.any()


def test_soft_cap_disables_label_words_while_the_logits_are_small(folders):
    task = create_workload(folders.roberta, "task=sst2").task
    model = transformers.AutoModelForMaskedLM.from_pretrained(folders.roberta)
    model.lm_head.register_forward_hook(lambda module, args, output: 300 * (output / 300).tanh())
    assert disable_inexact_shortcuts(model, task.loss, create_batch(task), task.shortcuts) == ["label_words"]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("model_type", ["convbert", "mobilebert"])
def test_gradient_does_not_depend_on_the_length_of_other_examples(folders, tmp_path, model_type):
    source = save_checkpoint(create_model(model_type, "MaskedLM"), tmp_path)
    workload = create_workload(source, "task=sst2", "task.head=true", f"data_dir={folders.data}")
    split = workload.examples(workload.rows(evaluation=False))
    model = workload.load().module.double().eval()
    with torch.no_grad():  # as noise does; the padding token's embedding starts at zero
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    examples = workload.task.invent([5, 9], np.random.default_rng(0))
    losses = [workload.task.loss(model, examples.collate(np.arange(count)))[0] for count in (1, 2)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.get_input_embeddings().weight) for loss in losses))
    assert workload.check(Unclipped(model)) == {"disabled_shortcuts": ["dynamic_padding"]}
    assert (split.lengths == POSITION_COUNT).all()


def test_bidirectional_model_is_refused_for_generation(tmp_path):
    source = save_checkpoint(create_model("gemma3_text", "CausalLM", use_bidirectional_attention=True), tmp_path)
    with pytest.raises(UsageError, match="is not causal"):
        create_workload(source, "task=e2e", "mech=nonprivate").load()


@pytest.mark.parametrize("model_type", ["camembert", "longformer", "mpnet", "data2vec-text", "ibert", "bert"])
def test_default_seq_len_is_the_longest_that_the_model_accepts(tmp_path, model_type):
    model = create_model(model_type, "MaskedLM").eval()
    seq_len = create_workload(save_checkpoint(model, tmp_path), "task=sst2").seq_len
    assert seq_len == POSITION_COUNT - 2 * (model_type != "bert")
    assert model(input_ids=torch.full((1, seq_len), 7)).logits.shape[1] == seq_len
    with pytest.raises((IndexError, RuntimeError)):
        model(input_ids=torch.full((1, seq_len + 1), 7))


def test_undeclared_length_limit_is_refused_before_training(folders):
    workload = create_workload(folders.gpt2, "task=e2e", f"data_dir={folders.data}")
    workload.examples(workload.rows(evaluation=False))
    model = workload.load().module
    model.transformer.wpe = torch.nn.Embedding(12, 16)
    with pytest.raises(UsageError, match=r"cannot run on a sequence of \d+ tokens"):
        workload.check(Unclipped(model))


@pytest.mark.parametrize(("name", "auto_name"), [("roberta", "Sequence"), ("gpt2", "Sequence"), ("vit", "Image")])
def test_classifier_checkpoint_with_as_many_labels_gets_a_new_head(folders, tmp_path, name, auto_name):
    is_image, auto = name == "vit", getattr(transformers, f"AutoModelFor{auto_name}Classification")
    labels = {index: f"old {index}" for index in range(10 if is_image else 2)}
    stock = auto.from_config(transformers.AutoConfig.from_pretrained(getattr(folders, name), id2label=labels))
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(1)
    overrides = ["task=digits"] if is_image else ["task=sst2", "task.head=true"]
    model = create_workload(save_checkpoint(stock, tmp_path), *overrides).build().module
    assert "old 0" not in model.config.id2label.values()
    for (path, actual), saved in zip(model.named_parameters(), stock.parameters()):
        assert actual.abs().max() < 0.2 if path.startswith(("classifier", "score")) else torch.equal(actual, saved)


@pytest.mark.parametrize("is_removed", [True, False])
def test_missing_or_misshapen_weight_is_refused(folders, tmp_path, is_removed):
    save_checkpoint(transformers.AutoModelForMaskedLM.from_pretrained(folders.bert), tmp_path)
    weights, name = load_file(tmp_path / "model.safetensors"), "bert.encoder.layer.1.output.dense.weight"
    weights = {key: value for key, value in weights.items() if key != name}
    save_file(weights if is_removed else weights | {name: torch.zeros(3, 3)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=f"for 1 of the model's tensors, such as {name}"):
        create_workload(tmp_path, "task=sst2", "task.head=true").build()


def test_encoder_without_a_language_model_head_is_refused_for_infilling(folders, tmp_path):
    save_checkpoint(transformers.AutoModel.from_pretrained(folders.bert), tmp_path)
    with pytest.raises(UsageError, match=r"cls\.predictions.*task\.head=true"):
        create_workload(tmp_path, "task=sst2").build()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=convnet model.source=my_module.Net", "takes no model.source"),
        ("model=convnet model.shape.widths=8", "takes no model.shape"),
        ("model=resnet18 model.shape.width_per_group=8", "model.shape.width_per_group is not supported"),
        ("model=resnet18 model.shape.name=resnet81", "did you mean 'resnet"),
        ("model=resnet18 model.shape.name=squeezenet1_1", "no linear classifier"),
        ("model=gpt2 model.shape.model_type=gtp2", "did you mean 'gpt2'"),
        ("model=gpt2 model.shape.n_layer=1 model.shape.n_head=7", "divisible"),
        ("model=gpt2 model.source=null model.pretrained=true", "no model.source"),
    ],
)
def test_model_settings_are_never_ignored(overrides, message):
    with pytest.raises(UsageError, match=message):
        Workload(miniatures.settings(*overrides.split())).build()


def test_misspelt_nested_shape_key_is_refused():
    settings = miniatures.settings("model=gpt2")
    settings.model.shape = {"model_type": "gemma3", "text_config": {"hiden_size": 8}}
    with pytest.raises(UsageError, match="did you mean 'hidden_size'"):
        Workload(settings)


def test_shape_that_differs_from_the_pretrained_model_is_refused(folders):
    with pytest.raises(UsageError, match=r"model\.shape\.n_layer=12, but the pretrained .* has 2"):
        create_workload("gpt2", "task=e2e", f"model.source={folders.gpt2}")


def test_built_in_llama_has_the_constants_of_smollm2():
    config = Workload(miniatures.settings("model=llama")).config
    assert (config.rope_parameters["rope_theta"], config.rms_norm_eps) == (100000, 1e-5)


@pytest.mark.parametrize("mech", ["full", "lora", "bitfit"])
def test_vision_tower_is_frozen_in_a_text_task(tmp_path, mech):
    source = save_checkpoint(create_model("gemma3", "CausalLM"), tmp_path)
    workload = create_workload(source, "task=e2e", f"mech={mech}")
    model = workload.load().module
    workload.task.loss(model, create_batch(workload.task)).sum().backward()
    assert all(parameter.requires_grad == (parameter.grad is not None) for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("model_type", "expected"), [("deberta-v2", {"query_proj", "value_proj"}), ("modernbert", {"Wqkv"})]
)
def test_lora_finds_the_attention_projections(tmp_path, model_type, expected):
    source = save_checkpoint(create_model(model_type, "MaskedLM"), tmp_path)
    model = create_workload(source, "task=sst2", "mech=lora").build().module
    assert {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith(".lora_A")} == expected
