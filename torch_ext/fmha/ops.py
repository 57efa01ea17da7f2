"""The ops as typed functions. docs/operator.md is their contract."""

import inspect
from typing import Any, get_args

import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from fmha._core.arguments import convert_arguments, convert_scalar
from fmha._core.no_grad import call_op
from fmha._core.schema import keyword_defaults


class Options(TypedDict, total=False):
    """The keyword arguments of `batch_prefill` and of the functions that share them, in the schema's order.

    This gives their types. Their defaults are the schema's.
    """

    seqlens_k: Tensor | None
    kv_indptr: Tensor | None
    kv_last_page_lens: Tensor | None
    q_offsets: Tensor | None
    max_seqlen_q: int | Tensor
    max_seqlen_k: int | Tensor
    softmax_scale: float | None
    causal: bool
    window_left: int
    window_right: int
    sink_tokens: int
    sink_logits: Tensor | None
    logits_soft_cap: float
    alibi_slopes: Tensor | None
    custom_mask: Tensor | None
    mask_indptr: Tensor | None
    q_descale: Tensor | float | None
    k_descale: Tensor | float | None
    v_descale: Tensor | float | None
    num_splits: int
    batch_invariant: bool
    fp8_matmul: bool
    attention_chunk: int
    key_spans: Tensor | None
    key_indices: Tensor | None
    key_block_size: int
    attn_mask: Tensor | None
    k_tail: Tensor | None
    v_tail: Tensor | None
    out_scale: Tensor | float | None


# The schema's type of each: the first of those above.
_OPTION_TYPES = {name: (get_args(types) or [types])[0] for name, types in Options.__annotations__.items()}
_TENSOR_NAMES = ("q", "k_cache", "v_cache", "cu_seqlens_q", "page_table", "out", "lse")
_QUANTIZE_OPTIONS = ("tail", "global_descale", "v", "v_cache", "v_descale", "v_tail", "v_global_descale")
_QUANTIZE_TYPES = dict.fromkeys(_QUANTIZE_OPTIONS, Tensor)
_SELECT_TYPES = _OPTION_TYPES | {"key_counts": Tensor}
# A GPU reports its compute capability, and the build names its target with a suffix.
_TARGET_OF_ARCH = {"sm_90": "sm_90a", "sm_100": "sm_100f"}


def make_options(**options: Unpack[Options]) -> Options:
    """`Options(...)` in a form that torch.compile can trace."""
    return options


def batch_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """Attention for a varlen (ragged) batch of B requests over a paged KV cache of P pages of S tokens.

    Hk may be any divisor of Hq (GQA, MQA). A call never waits for the device, so a CUDA graph can hold it.
    An option of None has its default. A descale may be a number, and a tensor of indices or of values for
    each head may be a list, which is copied to the device on every call.

    Args:
        q: `[T, Hq, D]`, the rows of all requests.
        k_cache: `[P, S, Hk, D]`, `[P, Hk, D]` or `[P, Hk, D/x, S, x]`; read in place. In FP4 its last
            size is half the number of channels. `fmha.formats` cuts the engines' quantized pools into views.
        v_cache: `[P, S, Hk, Dv]`, `[P, Hk, Dv]` or `[P, Hk, S/x, Dv, x]`. For absorbed MLA it is
            `k_cache[..., :Dv]`.
        cu_seqlens_q: `[B + 1]`; request b owns the rows from entry b up to entry b + 1.
        page_table: The block table: `[B, max_pages]` with `seqlens_k`, or `[n]` with `kv_indptr`.
        seqlens_k: `[B]`, the number of keys of each request.
        kv_indptr: `[B + 1]`, where each request's entries start in a 1-D table.
        kv_last_page_lens: `[B]`, the keys in each last page; stands in for `seqlens_k` with a 1-D table.
        q_offsets: `[B]`, the position of each request's first row; by default its rows are its last keys.
        max_seqlen_q: A scheduling hint; a wrong one costs only speed. A tensor counts as no hint.
        max_seqlen_k: Likewise.
        softmax_scale: By default `D ** -0.5`.
        causal: Hides the keys after a row's position.
        window_left: The sliding window: how many keys before its position a row sees; -1 for all.
        window_right: How many after it, unless `causal`; -1 for all.
        sink_tokens: How many leading keys stay visible left of the window.
        sink_logits: `[Hq]`, one more logit in each softmax, which has no value.
        logits_soft_cap: If c > 0, a score s becomes `c * tanh(s / c)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`; slope x distance is subtracted from each score.
        custom_mask: Flat bool, a `q_len x kv_len` matrix for each request; False hides a key.
        mask_indptr: `[B + 1]`, where each matrix starts and ends, with no spare entry.
        q_descale: Multiplies q: one value, `[Hk]` or `[B, Hk]`.
        k_descale: Multiplies K: any of those, `[P, 1, Hk]`, `[P, S, Hk]`, or `[P, S, Hk, G]` for G equal
            groups of the cache's channels. The last may also be E4M3 or E8M0.
        v_descale: Multiplies V, likewise.
        num_splits: Split-KV: up to how many parts to cut a key range into; 0 lets the library choose.
            With 1, a request's bits do not depend on the rest of the batch.
        batch_invariant: Gives a row the same bits in any batch, and whether it comes in a whole prefill, a
            chunk or a decode. It may be slower, and never splits.
        fp8_matmul: With FP8 q and an FP8 cache, permits products in FP8. No kernel uses the permission.
        attention_chunk: Chunked attention: if c > 0, a row sees only its own aligned run of c positions,
            and the sink tokens.
        key_spans: `[T, 2]`, the first and last of the keys that a row sees whatever its window and chunk
            say, such as those of its image; (-1, -1) for none.
        key_indices: Top-k attention: `[T, n]` or `[T, Hk, n]`, the only keys that a row may see, as positions
            in its request and in any order. One that names no key, such as -1, adds nothing.
        key_block_size: How many consecutive keys each entry of `key_indices` stands for.
        attn_mask: `[B, Hq, Q, K]` with any strides, in which any size may be 1. A bool mask hides a key where
            it is False. One of fp32 or q's 16-bit dtype is added to the scores, and -inf hides.
        k_tail: `[P, S, Hk, Dt]` in fp16 or bf16: further channels of K after the cache's own, with no
            descale. D counts them.
        v_tail: Likewise for V.
        out_scale: One value that multiplies `out` before it is rounded, such as V's global scale.

    Returns:
        `out`, `[T, Hq, Dv]` in q's dtype (bfloat16 for FP8), and `lse`, `[Hq, T]`, the log-sum-exp: the
        natural logarithm of each softmax denominator.
    """
    inputs: tuple[Any, ...] = q, k_cache, v_cache, cu_seqlens_q, page_table
    inputs, options = convert_arguments("batch_prefill", _TENSOR_NAMES, inputs, _OPTION_TYPES, options)
    return call_op("batch_prefill", inputs, options)


def batch_prefill_out(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    out: Tensor,
    lse: Tensor | None = None,
    **options: Unpack[Options],
) -> None:
    """`batch_prefill` into the caller's `out` and, if it is given, `lse`. Every row is written."""
    tensors: tuple[Any, ...] = q, k_cache, v_cache, cu_seqlens_q, page_table, out, lse
    tensors, options = convert_arguments("batch_prefill_out", _TENSOR_NAMES, tensors, _OPTION_TYPES, options)
    call_op("batch_prefill_out", tensors, options)


def validate(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    **options: Unpack[Options],
) -> None:
    """Raises what `batch_prefill` would on the CPU, for tensors on any device. It waits for a GPU."""
    inputs, options = prefill_arguments("validate", (q, k_cache, v_cache, cu_seqlens_q, page_table), options)
    torch.ops.fmha.validate.default(*inputs, **options)


def explain(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    *,
    target: str | None = None,
    **options: Unpack[Options],
) -> list[str]:
    """The names of the kernels that `batch_prefill` would launch, in order. It launches none.

    It raises what the call would for a bad shape, dtype or option, and looks at no tensor's values.

    Args:
        target: A GPU such as "gfx950" or "sm_90a", which neither the machine nor the build need have. By
            default, the device of the tensors.
    """
    if target is not None and not (isinstance(target, str) and target.strip()):
        raise ValueError(f"fmha: target must be None or a name such as 'gfx942', got {target!r}")
    inputs, options = prefill_arguments("explain", (q, k_cache, v_cache, cu_seqlens_q, page_table), options)
    if q.is_meta:
        raise ValueError("fmha: explain needs real tensors, whose addresses it checks; q is a meta tensor")
    name = (target or "").strip().lower().partition(":")[0]  # ROCm appends features, as in gfx942:xnack-
    if name == q.device.type == "cpu":
        name = ""
    return torch.ops.fmha.explain(*inputs, _TARGET_OF_ARCH.get(name, name), **options).split()


def append_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
) -> None:
    """Writes row t of `k` `[T, Hk, D]` and `v` `[T, Hk, Dv]` into the caches at `slots[t]`.

    A slot is `page * S + token`, and -1 skips its row. Values are divided by the descales (any form
    but per request), and saturate when they are converted. Where V lies inside K, as in absorbed MLA, `v`
    and `v_cache` are both None.
    """
    names, tensors = ("k", "v", "k_cache", "v_cache", "slots"), (k, v, k_cache, v_cache, slots)
    descales = {"k_descale": k_descale, "v_descale": v_descale}
    call_op("append_kv", *convert_arguments("append_kv", names, tensors, _OPTION_TYPES, descales))


def quantize_kv(
    x: Tensor,
    cache: Tensor,
    descale: Tensor,
    slots: Tensor,
    *,
    tail: Tensor | None = None,
    global_descale: Tensor | float | None = None,
    v: Tensor | None = None,
    v_cache: Tensor | None = None,
    v_descale: Tensor | None = None,
    v_tail: Tensor | None = None,
    v_global_descale: Tensor | float | None = None,
) -> None:
    """Quantizes row t of `x` `[T, Hk, D]` into `slots[t]`, as in `append_kv`, and writes its descales.

    A group's descale is its largest magnitude over the largest value of the cache's dtype, rounded up. A
    group with a NaN or an infinity reads back as NaN.

    Args:
        cache: A linear cache in FP8, int8 or FP4.
        descale: `[P, S, Hk, G]` in fp32, E4M3 or E8M0, for G equal groups of the cache's channels.
        tail: `[P, S, Hk, Dt]` in fp16 or bf16, which takes the last Dt channels as they are.
        global_descale: One value or `[Hk]`, by which the other channels are divided first.
        v: V's rows, to write them in the same launch as K's, which are then `x`. It needs `v_cache` and
            `v_descale`, and may have `v_tail` and `v_global_descale`.
    """
    names, tensors = ("x", "cache", "descale", "slots"), (x, cache, descale, slots)
    given = tail, global_descale, v, v_cache, v_descale, v_tail, v_global_descale
    options = dict(zip(_QUANTIZE_OPTIONS, given, strict=True))
    call_op("quantize_kv", *convert_arguments("quantize_kv", names, tensors, _QUANTIZE_TYPES, options))


def select_keys(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    top_k: int,
    *,
    seqlens_k: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    key_counts: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    max_seqlen_k: int | Tensor = 0,
) -> Tensor:
    """The indexer of sparse attention: each row's `top_k` best keys, ready for `key_indices`.

    The score of key j for row t is the sum over h of `weights[t, h] * relu(q[t, h] . k[j])`. A tie goes to
    the lower position, and NaN ranks last. The arguments that are not listed are as in `batch_prefill`.

    Args:
        q: `[T, Hi, Di]`.
        k_cache: A linear cache with one head.
        weights: `[T, Hi]` in fp32.
        top_k: 1 to 8192.
        key_counts: `[T]`, how many of its request's first keys a row sees; by default those up to its
            position.

    Returns:
        int32 `[T, top_k]`: positions in the row's request in ascending order, then -1.
    """
    names = ("q", "k_cache", "weights", "cu_seqlens_q", "page_table")
    options = {
        "seqlens_k": seqlens_k,
        "kv_indptr": kv_indptr,
        "kv_last_page_lens": kv_last_page_lens,
        "key_counts": key_counts,
        "k_descale": k_descale,
        "max_seqlen_k": max_seqlen_k,
    }
    inputs: tuple[Any, ...] = q, k_cache, weights, cu_seqlens_q, page_table
    inputs, options = convert_arguments("select_keys", names, inputs, _SELECT_TYPES, options)
    return call_op("select_keys", (*inputs, convert_scalar("top_k", int, top_k)), options)


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins N results over disjoint keys, `[N, T, Hq, Dv]` and `[N, Hq, T]`, into the result over all.

    This is the combine step of split-KV. A part whose log-sum-exp is -inf or +inf is empty, and its `out`
    is not looked at.
    """
    return call_op("merge_states", *convert_arguments("merge_states", ("outs", "lses"), (outs, lses), {}, {}))


def prefill_arguments(
    function: str, tensors: tuple[Any, ...], options: Options
) -> tuple[tuple[Any, ...], Options]:
    """`batch_prefill`'s inputs and options, as the schema takes them."""
    return convert_arguments(function, _TENSOR_NAMES, tensors, _OPTION_TYPES, options)


def publish_signature() -> None:
    """Has `help` and `inspect` show each option of `batch_prefill`, with its default. Needs the library."""
    signature, types = inspect.signature(batch_prefill), Options.__annotations__
    inputs = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=types.get(name))
        for name, default in keyword_defaults(torch.ops.fmha.batch_prefill.default).items()
    ]
    vars(batch_prefill)["__signature__"] = signature.replace(parameters=[*inputs, *options])
