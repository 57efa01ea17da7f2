"""Shrinks the default config of any architecture, going by the names of its fields."""

import re
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

WINDOW = 6  # every input is longer
VOCABULARY = 300
FIRST_SPECIAL_TOKEN = 200

_DEPTH = re.compile(
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks|(\w+_)?num_hidden_layers|\w+_num_layers"
)
_HEADS = re.compile(r"(\w+_)?(attention_heads|num_heads|n_heads?|kv_heads|key_value_heads|query_groups)")
_HEAD_SIZE = re.compile(r"(\w+_)?(head_dim|head_size)|d_kv|kv_channels|query_pre_attn_scalar")
_WIDTH = re.compile(
    r"(\w+_)?(hidden_size|intermediate_size|dim|dims|dimension|d_model|n_embd|width|lora_rank|embedding_size"
    r"|d_ff|n_inner|channels|hidden)(_\w+)?"
)
_WINDOW = re.compile(
    r"(\w+_)?sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size"
)
_ACTIVE_EXPERTS = re.compile(r"\w*(experts_per_tok(en)?|top_k_experts|moe_topk|moe_k)")
_TOKEN = re.compile(r"\w*(token_ids?|token_index|token_idx|padding_idx|_token)")
# Fields that some defaults leave to the checkpoint.
_IF_UNSET = dict(
    vocab_size=VOCABULARY, num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1, prediction_length=4
)
# Fields whose defaults depend on sizes that are changed here.
_FIXED = dict(
    num_expert_group=1,
    mamba_n_heads=4,
    mamba_d_head=32,
    mamba_d_ssm=128,
    mamba_chunk_size=8,
    mamba_d_state=8,
    n_groups=1,
    upsample_groups=1,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    num_kv_shared_layers=0,
    max_window_layers=1,
    max_source_positions=48,
    mm_tokens_per_image=16,
)

# What an architecture lacks by default, or what the names of its fields do not tell.
_SETTINGS: dict[str | None, dict[str, Any]] = {
    "moonshine_streaming": dict(num_key_value_heads=4),
    "moonshine_streaming_encoder": dict(sliding_windows=[[4, 2], [4, 0]], num_hidden_layers=2),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
    "musicgen_decoder": dict(num_codebooks=1),
    "musicgen_melody_decoder": dict(num_codebooks=1),
    "diffusion_gemma_text": dict(num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    "gemma4_unified_text": dict(use_bidirectional_attention="vision"),
    "xmod": dict(default_language="en_XX"),
    "t5gemma2_decoder": dict(dropout_rate=0.0),
    "t5gemma2_text": dict(dropout_rate=0.0),
    # With a choice of experts, two nearly tie, and rounding decides between them in SDPA too.
    "nemotron_h": dict(num_experts_per_tok=4),
    "esm": dict(pad_token_id=0),
    "deepseek_ocr2_text": dict(mlp_layer_types=["dense", "sparse"]),
    "hunyuan_vl_text": dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2] * 4)),
    "chameleon": dict(vocabulary_map={"<image>": FIRST_SPECIAL_TOKEN}),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "bamba": dict(attn_layer_indices=[1]),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"]),
    "llama4_vision_model": dict(intermediate_size=256),
    "gemma4_text": dict(use_bidirectional_attention="vision"),
}


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    head_size: int | None  # None keeps the default
    cuts_layers: bool
    turns_options_on: bool  # windows and towers that the default config leaves out


# In the order in which they are tried. The later ones change less, and so suit more architectures.
SIZES = (
    Sizes(64, 4, 16, cuts_layers=True, turns_options_on=True),
    Sizes(64, 4, 16, cuts_layers=True, turns_options_on=False),
    Sizes(256, 2, None, cuts_layers=True, turns_options_on=False),
    Sizes(256, 4, 64, cuts_layers=True, turns_options_on=False),
    Sizes(64, 4, 16, cuts_layers=False, turns_options_on=False),
    Sizes(128, 2, None, cuts_layers=False, turns_options_on=False),
)


def small_config(kind: type[PreTrainedConfig], sizes: Sizes) -> PreTrainedConfig:
    fields = kind().to_dict()
    if sizes.turns_options_on:
        for name, part in kind.sub_configs.items():
            if (
                fields.get(name) is None
                and issubclass(part, PreTrainedConfig)
                and part is not PreTrainedConfig
            ):
                fields[name] = part().to_dict()
    return kind(**_shrunk(fields, sizes, {}))


def _shrunk(fields: dict[str, Any], sizes: Sizes, tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` maps special tokens to their new ids, so that the parts of a model agree on them."""
    fields = _with_few_layers(fields) if sizes.cuts_layers else fields
    small = {name: _field(str(name), value, sizes, tokens) for name, value in fields.items()}
    heads = fields.get("num_attention_heads")
    if isinstance(heads, int) and (fields.get("num_key_value_heads") or heads) < heads:
        small["num_key_value_heads"] = sizes.heads // 2
    if fields.get("num_key_value_heads", 0) is None:
        small["num_key_value_heads"] = sizes.heads
    if fields.get("head_dim", 0) is None:
        small["head_dim"] = sizes.width // sizes.heads
    if fields.get("out_features"):  # the stages of a backbone, of which fewer are left
        small |= dict(out_features=None, out_indices=None)
    if "qk_rope_head_dim" in fields and "qk_head_dim" in fields:
        small["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
    if type(fields.get("image_size")) is int and type(fields.get("patch_size")) is int:
        small["image_size"] = min(fields["image_size"], 8 * fields["patch_size"])
    if sizes.turns_options_on and fields.get("sliding_window", 0) is None:
        small["sliding_window"] = WINDOW
        if "use_sliding_window" in fields:
            small["use_sliding_window"] = True
            small.pop("layer_types", None)
    return small | _SETTINGS.get(fields.get("model_type"), {})


def _field(name: str, value: Any, sizes: Sizes, tokens: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return value if name in ("id2label", "label2id") else _shrunk(value, sizes, tokens)
    if name == "mrope_section" and value and sizes.head_size:
        return [sizes.head_size // parts for parts in (8, 8, 4)]
    if isinstance(value, list | tuple):
        return type(value)(_field(name, item, sizes, tokens) for item in value)
    if value is None:
        return _IF_UNSET.get(name)
    if type(value) is not int or value <= 0:
        return value
    if name in _FIXED:
        return _FIXED[name]
    if _TOKEN.fullmatch(name):
        return value if value < 100 else tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens))
    if name == "image_size":
        return value if value < 512 else 256
    if name == "max_position_embeddings":
        return max(value, 64)
    if name in ("num_frames", "frames_per_clip"):
        return min(value, 4)
    if "vocab" in name:
        return VOCABULARY if name == "vocab_size" else min(value, VOCABULARY)
    if _WINDOW.fullmatch(name):
        return WINDOW
    if _HEADS.fullmatch(name):
        return sizes.heads if value > 1 else 1
    if _HEAD_SIZE.fullmatch(name):
        return sizes.head_size or value
    if _ACTIVE_EXPERTS.fullmatch(name):
        return min(value, 2)
    if "expert" in name and not _WIDTH.fullmatch(name):
        return min(value, 4)
    if _WIDTH.fullmatch(name) and value > 128:
        return sizes.width
    return value


def _with_few_layers(fields: dict[str, Any]) -> dict[str, Any]:
    """Keeps the first two layers, and the first of each other type."""
    fields = dict(fields)
    for name, depth in list(fields.items()):
        if _DEPTH.fullmatch(str(name)) and type(depth) is int and depth > 2:
            lists = {key: x for key, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth}
            types = list(zip(*(x for x in lists.values() if len(set(map(str, x))) <= 3), strict=True))
            kept = sorted({0, 1, *(types.index(layer) for layer in types)})
            fields |= {key: [x[i] for i in kept] for key, x in lists.items()} | {name: len(kept)}
            if overrides := fields.get("per_layer_config"):
                overrides = {int(layer): x for layer, x in overrides.items()}
                fields["per_layer_config"] = {
                    new: overrides[i] for new, i in enumerate(kept) if i in overrides
                }
    return fields
