"""Tiny models, tokenizers and data sets, made on the spot."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from dpbench.cli.runner import settings_of
from dpbench.jobs.defaults import resolve
from dpbench.models.loading import Head, Network

VOCABULARY = 400
ENCODER = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
SHAPES = {
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 128, "bos_token_id": 2, "eos_token_id": 2},
    "roberta": ENCODER | {"max_position_embeddings": 130},
    "bert": ENCODER | {"max_position_embeddings": 128, "pad_token_id": 1},
    "llama": ENCODER | {"num_key_value_heads": 1, "tie_word_embeddings": True, "max_position_embeddings": 128},
    "mistral": ENCODER | {"num_key_value_heads": 1},
    "qwen3": ENCODER | {"num_key_value_heads": 1, "head_dim": 8},
    "vit": ENCODER | {"image_size": 16, "patch_size": 4},
}
AUTO = {
    "gpt2": "CausalLM",
    "llama": "CausalLM",
    "mistral": "CausalLM",
    "qwen3": "CausalLM",
    "roberta": "MaskedLM",
    "bert": "MaskedLM",
    "vit": "ImageClassification",
}
GOOD, BAD = ["great", "fine", "lovely"], ["terrible", "dull", "awful"]
PLACES = ["Aromi", "Zizzi", "Cocum", "Strada"]


def settings(*overrides, resolved=True):
    """What the command line would hand to a job."""
    given = settings_of(["device=cpu", *map(str, overrides)])
    return resolve(given) if resolved else given


def resnet():
    module = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    module.layer2 = module.layer3 = module.layer4 = torch.nn.Identity()
    module.inplanes = 64
    module.layer2 = module._make_layer(torchvision.models.resnet.BasicBlock, 8, 1, stride=2)
    module.fc = torch.nn.Linear(8, 10)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.5, 2)
    return Network(module, Head("image classes", 10, 16), ["fc"])


def tokenizer():
    special = {
        "cls_token": "<s>",
        "pad_token": "<pad>",
        "sep_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    text = " " + " ".join([*GOOD, *BAD, *PLACES, "yes no maybe It was a film is pub name Type"])
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    pieces.train_from_iterator([text], trainer)
    pieces.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", **special)


def write_folders(root: Path):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for name, shape in SHAPES.items():
        config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **shape)
        getattr(transformers, f"AutoModelFor{AUTO[name]}").from_config(config).save_pretrained(root / name)
        if name != "vit":
            tokenizer().save_pretrained(root / name)

    def reviews(count):
        labels = rng.integers(2, size=count).tolist()
        return [" ".join(["a film", *rng.choice([BAD, GOOD][label], rng.integers(1, 6))]) for label in labels], labels

    def write(folder, splits, make):
        for split, count in zip(splits, (96, 24)):
            datasets.Dataset.from_dict(make(count)).to_parquet(root / "data" / folder / f"{split}.parquet")

    def pairs(first, second):
        return lambda count: dict(zip((second, "label"), reviews(count))) | {first: ["It was a film?"] * count}

    def restaurants(count):
        names = rng.choice(PLACES, count)
        return {
            "meaning_representation": [f"name[{name}], eatType[pub]" for name in names],
            "human_reference": [f"{name} is a {rng.choice(GOOD)} pub" for name in names],
        }

    def pictures(label):
        def make(count):
            labels = rng.integers(2, size=count)
            pixels = rng.integers(100, size=(count, 8, 8, 3)) + 150 * labels[:, None, None, None]
            return {"img": [Image.fromarray(each) for each in pixels.astype(np.uint8)], label: labels}

        return make

    for folder in ("sst2", "qnli", "qqp", "mnli", "e2e_nlg", "cifar10", "cifar100"):
        (root / "data" / folder).mkdir(parents=True)
    write("sst2", ("train", "validation"), lambda count: dict(zip(("sentence", "label"), reviews(count))))
    write("qnli", ("train", "validation"), pairs("question", "sentence"))
    write("qqp", ("train", "validation"), pairs("question1", "question2"))
    write("mnli", ("train", "validation_matched"), pairs("premise", "hypothesis"))
    write("e2e_nlg", ("train", "test"), restaurants)
    write("cifar10", ("train-00000-of-00001", "test"), pictures("label"))
    write("cifar100", ("train", "test"), pictures("fine_label"))
    return SimpleNamespace(**{name: root / name for name in (*SHAPES, "data")})
