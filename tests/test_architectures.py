"""Tiny random versions of many architectures, unedited, against the loop."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torchvision import models

from reference import assert_exact

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
PAIR = {"vocab_size": 32, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
BART = PAIR | {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in HALVES.items()}
IMAGE = {"image_size": 16, "patch_size": 4}
WAVE = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4}
WAVE |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}

TRANSFORMERS = {
    "albert": ("MaskedLM", SMALL | {"embedding_size": 8}),
    "distilbert": ("MaskedLM", {"vocab_size": 32, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}),
    "electra": ("MaskedLM", SMALL | {"embedding_size": 8}),
    "deberta-v2": ("MaskedLM", SMALL | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "mpnet": ("MaskedLM", SMALL),
    "modernbert": ("MaskedLM", SMALL | {"pad_token_id": 0}),
    "roformer": ("MaskedLM", SMALL),
    "gpt_neox": ("CausalLM", SMALL),
    "opt": ("CausalLM", SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 8}),
    "bloom": ("CausalLM", {"vocab_size": 32, "hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "falcon": ("CausalLM", SMALL),
    "phi": ("CausalLM", SMALL),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 2}),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}),
    "mamba": ("CausalLM", {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "t5": ("Seq2SeqLM", PAIR | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
    "bart": ("Seq2SeqLM", BART),
    "whisper": ("SpeechSeq2Seq", BART | {"num_mel_bins": 4, "max_source_positions": 8}),
    "wav2vec2": ("AudioClassification", SMALL | WAVE),
    "beit": ("ImageClassification", SMALL | IMAGE | {"use_relative_position_bias": True}),
    "dinov2": ("ImageClassification", SMALL | IMAGE),
    "swin": ("ImageClassification", IMAGE | {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}),
    "convnext": ("ImageClassification", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}),
}
TORCHVISION = {
    "mobilenet_v2": lambda: models.MobileNetV2(4, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2]]),
    "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8], 4),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=4),
    "squeezenet": lambda: models.SqueezeNet("1_1", 4),
    "vision_transformer": lambda: models.VisionTransformer(32, 8, 2, 2, 16, 24, num_classes=4),
}
# Every other one must stay on the fast path.
SLOW = {"mixtral"}


def text_loss(model, batch):
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return F.cross_entropy(model(**inputs).logits.mT, batch["labels"], reduction="none").mean(1)


def class_loss(model, batch):
    output = model(batch["x"])
    return F.cross_entropy(getattr(output, "logits", output), batch["labels"], reduction="none")


def inputs_for(kind):
    ids, mask = torch.randint(2, 32, (4, 4)), (torch.arange(4) < torch.tensor([4, 2, 3, 4])[:, None]).long()
    text, classes = {"input_ids": ids, "attention_mask": mask, "labels": ids.flip(0)}, torch.tensor([0, 1, 1, 0])
    return {
        "Seq2SeqLM": text | {"decoder_input_ids": ids.flip(1)},
        "SpeechSeq2Seq": {"input_features": torch.randn(4, 4, 16), "decoder_input_ids": ids, "labels": ids.flip(0)},
        "AudioClassification": {"x": torch.randn(4, 40), "labels": classes},
        "ImageClassification": {"x": torch.randn(4, 3, 16, 16), "labels": classes},
        "torchvision": {"x": torch.randn(4, 3, 32, 32).double(), "labels": classes},
    }.get(kind, text)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMERS | TORCHVISION)
def test_exact(name):
    if name in TORCHVISION:
        kind, model = "torchvision", TORCHVISION[name]().double()  # in float32, rounding flips some ReLUs
    else:
        kind, shape = TRANSFORMERS[name]
        config = transformers.AutoConfig.for_model(name, **shape)
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    with torch.no_grad():  # some heads and scales start at zero
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    batch = inputs_for(kind)
    for method in ("auto", "ghost"):
        assert_exact(
            model.eval(), class_loss if "x" in batch else text_loss, batch, method, slow=name in SLOW, tolerance=5e-4
        )
