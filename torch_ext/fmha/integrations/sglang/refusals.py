"""What the back end cannot serve. Each check runs as early as SGLang knows the answer."""

from typing import Any

import torch

from fmha._utils.errors import refuse

_SPECULATION = (None, "EAGLE", "EAGLE3", "NGRAM", "STANDALONE")
_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_SPARSE_MODELS = ("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
_FLAGS = (
    "dllm_algorithm",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_multi_layer_eagle",
    "enable_page_major_kv_layout",
    "enable_prefill_cp",
    "enable_unified_memory",
    "speculative_draft_window_size",
)


def check_cache(args: Any, model: Any) -> None:
    from sglang.srt.configs.model_config import is_deepseek_v4

    refuse(
        **{
            f"kv_cache_dtype {args.kv_cache_dtype}": args.kv_cache_dtype not in _CACHE_DTYPES,
            "DeepSeek V4's compressed caches": is_deepseek_v4(model.hf_config),
        }
    )


def check_arguments(args: Any, model: Any) -> None:
    """Before the model loads. `args` are the resolved server arguments, and `model` is the `ModelConfig`."""
    from sglang.srt.environ import envs
    from sglang.srt.utils.aiter import use_aiter

    hnd = envs.SGLANG_USE_HND_KVCACHE.get()
    vectorized = use_aiter() and not hnd and envs.SGLANG_AITER_KV_CACHE_LAYOUT.get().lower() != "nhd"
    drafts_a_tree = args.speculative_algorithm not in (None, "NGRAM") and args.speculative_eagle_topk != 1
    refuse(
        **{flag: getattr(args, flag) for flag in _FLAGS},
        **{
            f"speculative_algorithm {args.speculative_algorithm}": (
                args.speculative_algorithm not in _SPECULATION
            ),
            "speculative_eagle_topk > 1 with page_size > 1": drafts_a_tree and args.page_size > 1,
            "full CUDA graphs of prefill batches": args.cuda_graph_config.prefill.backend == "full",
            "SGLANG_AITER_KV_CACHE_LAYOUT": vectorized,
            "SGLANG_USE_HND_KVCACHE with cross attention": hnd and model.is_encoder_decoder,
            "speculation with cross attention": args.speculative_algorithm and model.is_encoder_decoder,
            "float32 on a GPU": args.device != "cpu" and model.dtype == torch.float32,
            f"a bf16 cache with a {model.dtype} model": (
                args.kv_cache_dtype in ("bf16", "bfloat16") and model.dtype != torch.bfloat16
            ),
        },
        context_parallelism=args.dcp_size > 1 or args.attn_cp_size > 1,
    )
    check_cache(args, model)
    _check_model(model, fp8=args.kv_cache_dtype.startswith("fp8"))
    _check_sparse_attention(args, model.hf_config)


def _check_model(model: Any, fp8: bool) -> None:
    from sglang.srt.configs.model_config import AttentionArch

    config, text = model.hf_config, model.hf_text_config
    refuse(
        **{
            "MOSS-VL's cross-attention mask": "MossVLForConditionalGeneration" in config.architectures,
        },
        attn_temperature_len=getattr(text, "attn_temperature_len", -1) > 0,
    )
    if model.attention_arch == AttentionArch.MLA:
        sizes = {(model.kv_lora_rank + model.qk_rope_head_dim, model.kv_lora_rank)}
    else:
        sizes = {(model.head_dim, model.v_head_dim), (model.swa_head_dim, model.swa_v_head_dim)}
    unit, cache = (16, " with an FP8 cache") if fp8 else (8, "")
    for d, dv in sizes:
        refuse(**{f"head size {d}/{dv}{cache}": d > 576 or dv > 512 or d % unit or dv % unit})


def _check_sparse_attention(args: Any, config: Any) -> None:
    from sglang.srt.configs import model_config as configs

    if configs.is_deepseek_dsa(config):
        name = config.architectures[0]
        is_plain = configs.get_dsa_index_kpool(config) == 1 and configs.dsa_supports_dense_attention(config)
        refuse(
            **{
                f"the top-k indexer of {name}": name not in _SPARSE_MODELS or not is_plain,
                "SGLang's top-k indexer on ROCm": torch.version.hip,
                "speculation with top-k attention": args.speculative_algorithm,
                "packed FP8 rows in a top-k model's cache: pass --kv-cache-dtype bfloat16": (
                    args.kv_cache_dtype.startswith("fp8")
                ),
            }
        )


def check_pool(pool: Any) -> None:
    """Before the first batch, for pools that a model or a platform chooses by itself."""
    from sglang.srt.mem_cache import memory_pool as pools

    if type(pool) in (pools.MLATokenToKVPool, pools.DSATokenToKVPool):
        refuse(packed_fp8_rows=pool.dsa_kv_cache_store_fp8)
        return
    refuse(**{f"the KV pool {type(pool).__name__}": not isinstance(pool, pools.MHATokenToKVPool)})
    refuse(
        fp4_kv_cache=pool.is_quantized_kv_cache,
        mxfp8_kv_cache=isinstance(pool, pools.MHATokenToKVPoolMXFP8),
        **{f"kv_cache_layout {pool.kv_cache_layout}": pool.kv_cache_layout not in ("nhd", "hnd")},
    )


def check_layer(layer: Any) -> None:
    """Before the first batch, for options that a model's code gives its `RadixAttention`."""
    refuse(
        xai_temperature_len=layer.xai_temperature_len > 0,
        pos_encoding_mode=layer.pos_encoding_mode != "NONE",
        logit_capping_method=layer.logit_cap > 0 and layer.logit_capping_method != "tanh",
        window_anchor_at_start=layer.window_anchor_at_start,
    )
