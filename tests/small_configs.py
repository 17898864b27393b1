"""Saves a small checkpoint of any transformers language model type, by shrinking its default configuration."""

import dataclasses

import torch
import transformers

import miniatures

HIDDEN_SIZE, HEAD_SIZE, LAYER_COUNT, POSITION_COUNT = 32, 16, 2, 40
MAX_PARAMETER_COUNT = 30_000_000
# The names that the configuration classes give to each size.
SIZES = {
    miniatures.VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    POSITION_COUNT: "max_position_embeddings n_positions max_seq_len max_target_positions",
    HIDDEN_SIZE: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim
        attention_hidden_size lru_width true_hidden_size intra_bottleneck_size input_embedding_size d_latents
        output_embedding_size pooler_hidden_size out_hidden_size vision_output_dim projector_input_dim
        projector_output_dim entity_emb_size entity_vocab_size""",
    24: """intermediate_size ffn_dim d_ff dff n_inner d_inner hidden_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dim_ff
        expert_ffn_hidden_size dense_intermediate_size expert_intermediate_size moe_shared_expert_intermediate_size
        shared_experts_intermediate_size""",
    HEAD_SIZE: """head_dim d_head d_kv dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank global_head_dim
        linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim
        linear_head_dim swa_head_dim index_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size attention_window""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_attention_heads
        num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads encoder_attention_heads
        num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads linear_num_heads
        num_experts_per_token swa_num_attention_heads swa_num_key_value_heads index_n_heads index_num_heads""",
    1: "n_group n_groups topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL_VALUES = {name: size for size, names in SIZES.items() for name in names.split()}
TOKEN_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
# Types whose sizes constrain each other.
OVERRIDES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 4},
    "codegen": {"n_head": 4},
    "xmod": {"default_language": "en_XX"},
    "esm": {"vocab_size": miniatures.VOCABULARY, "mask_token_id": 4},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "hunyuan_v1_dense": {"head_dim": HEAD_SIZE},
    "hunyuan_v1_moe": {"head_dim": HEAD_SIZE},
    "ministral": {"head_dim": HEAD_SIZE},
    "nemotron": {"num_key_value_heads": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "feed_forward_size": 24},
}


def shrink_config(config):
    """Returns the keyword arguments of a small configuration of the same class."""
    arguments = {}
    layer_count = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = shrink_config(value) | {"model_type": value.model_type}
        elif name in TOKEN_IDS:
            arguments[name] = TOKEN_IDS[name]
        elif name in SMALL_VALUES and type(value) is int:
            arguments[name] = SMALL_VALUES[name]
        elif isinstance(value, list) and len(value) == layer_count:  # keeps two kinds of layer, if there are two
            other = next((item for item in value if item != value[0]), value[0])
            arguments[name] = [value[0], other]
    if "qk_rope_head_dim" in arguments and "head_dim" in arguments:
        arguments["head_dim"] = arguments["qk_rope_head_dim"]
    fields = {field.name for field in dataclasses.fields(config)}
    return {name: value for name, value in arguments.items() if name in fields or name == "model_type"}


def create_model(model_type, auto_name, **overrides):
    """`auto_name` is what follows "AutoModelFor" in the name of an auto class."""
    arguments = shrink_config(transformers.AutoConfig.for_model(model_type)) | OVERRIDES.get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, **arguments | overrides)
    for flag in ("is_decoder", "causal"):
        if auto_name == "CausalLM" and hasattr(config, flag):
            setattr(config, flag, True)
    auto = getattr(transformers, f"AutoModelFor{auto_name}")
    with torch.device("meta"):
        parameter_count = auto.from_config(config).num_parameters()
    if parameter_count > MAX_PARAMETER_COUNT:
        raise ValueError(f"{model_type} has {parameter_count:,} parameters after shrinking")
    return auto.from_config(config)


def save_checkpoint(model, directory):
    model.save_pretrained(directory)
    miniatures.tokenizer().save_pretrained(directory)
    return directory
