"""A wrong shape, dtype, stride, alignment or option raises before any launch, and names the argument."""

import math
import re

import pytest
import torch

import fmha
from fmha.testing import make_batch, make_selection
from tests.backends import GPU_LIKE, on
from tests.helpers import BF16, E4M3, E4M3_FNUZ, E8M0, FP4, FP16, FP32, INT8, strided

pytestmark = pytest.mark.no_wgmma


def zeros(*shape, dtype=FP16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def caches(*shape, dtype=FP16):
    return dict(k_cache=zeros(*shape, dtype=dtype), v_cache=zeros(*shape, dtype=dtype))


def raises_naming(*words):
    """Each word is a regular expression that the message must hold, in any order."""
    return pytest.raises(RuntimeError, match=re.compile("".join(rf"(?=.*\b(?:{w}))" for w in words), re.S))


def good_batch(**options):
    """B = 2, T = 5, Hq = 4, Hk = 2, D = 64, P = 3, S = 16."""
    return make_batch([2, 3], [20, 7], heads=4, kv_heads=2, **options)


CSR = dict(page_table=ints(3), kv_indptr=torch.tensor([0, 2, 3]))
VECTORIZED = dict(k_cache=zeros(3, 2, 8, 16, 8), v_cache=zeros(3, 2, 2, 64, 8))
MASK = dict(custom_mask=torch.ones(61).bool(), mask_indptr=torch.tensor([0, 40, 61]))

# What is changed in a good call, and the words that the message must hold.
WRONG_PREFILL = {
    "q rank": (dict(q=zeros(5, 256)), r"q\b"),
    "q dtype": (dict(q=zeros(5, 4, 64, dtype=torch.float64)), r"q\b"),
    "q last stride": (dict(q=strided(zeros(5, 4, 64))), r"q\b", "stride"),
    "heads 3/2": (dict(q=zeros(5, 3, 64)), r"q\b", "3", "2"),
    "no kv heads": (caches(3, 16, 0, 64), "k_cache"),
    "head size not a multiple of 8": (dict(q=zeros(5, 4, 60), **caches(3, 16, 2, 60)), "60", "8"),
    "head size 0": (dict(q=zeros(5, 4, 0), **caches(3, 16, 2, 0)), "0"),
    "head size above 576": (dict(q=zeros(5, 4, 584), k_cache=zeros(3, 16, 2, 584)), "k_cache", "584", "576"),
    "value size above 512": (dict(v_cache=zeros(3, 16, 2, 520)), "v_cache", "520", "512"),
    "fp8 head size": (dict(q=zeros(5, 4, 72), **caches(3, 16, 2, 72, dtype=E4M3)), "72", "16"),
    "head sizes differ": (dict(k_cache=zeros(3, 16, 2, 32)), "k_cache", "32", "64"),
    "cache rank": (caches(3, 64), "k_cache"),
    "cache ranks differ": (dict(k_cache=zeros(3, 1, 2, 64), v_cache=zeros(3, 2, 64)), "v_cache"),
    "page size 0": (caches(3, 0, 2, 64), "k_cache"),
    "pool sizes differ": (dict(v_cache=zeros(2, 16, 2, 64)), "v_cache"),
    "page sizes differ": (dict(v_cache=zeros(3, 8, 2, 64)), "v_cache"),
    "kv heads differ": (dict(v_cache=zeros(3, 16, 1, 64)), "v_cache"),
    "uint8 cache": (caches(3, 16, 2, 64, dtype=torch.uint8), "k_cache", "uint8"),
    "e5m2fnuz cache": (caches(3, 16, 2, 64, dtype=torch.float8_e5m2fnuz), "k_cache", "float8_e5m2fnuz"),
    "cache dtype not q's": (caches(3, 16, 2, 64, dtype=BF16), "k_cache", "bfloat16"),
    "fp8 q over a 16-bit cache": (dict(q=zeros(5, 4, 64, dtype=E4M3)), "k_cache"),
    "cache flavours differ": (
        dict(k_cache=zeros(3, 16, 2, 64, dtype=E4M3), v_cache=zeros(3, 16, 2, 64, dtype=E4M3_FNUZ)),
        "v_cache",
    ),
    "k last stride": (dict(k_cache=strided(zeros(3, 16, 2, 64))), "k_cache", "stride"),
    "v last stride": (dict(v_cache=strided(zeros(3, 16, 2, 64))), "v_cache", "stride"),
    "wrong vector width": (dict(k_cache=zeros(3, 2, 16, 16, 4), v_cache=zeros(3, 2, 4, 64, 4)), "k_cache"),
    "vector does not divide page": (
        dict(k_cache=zeros(3, 2, 8, 12, 8), v_cache=zeros(3, 2, 1, 64, 8)),
        "[kv]_cache",
    ),
    "vectorized v laid out as k": (caches(3, 2, 8, 16, 8), "v_cache"),
    "cu_seqlens_q empty": (dict(cu_seqlens_q=ints(0)), "cu_seqlens_q"),
    "cu_seqlens_q rank": (dict(cu_seqlens_q=ints(3, 1)), "cu_seqlens_q"),
    "cu_seqlens_q dtype": (dict(cu_seqlens_q=zeros(3, dtype=FP32)), "cu_seqlens_q", "int32"),
    "page_table rank": (dict(page_table=ints(2, 2, 1)), "page_table"),
    "page_table rows": (dict(page_table=ints(1, 2)), "page_table"),
    "page_table dtype": (dict(page_table=ints(2, 2).short()), "page_table", "int16"),
    "2-D table without lengths": (dict(seqlens_k=None), "seqlens_k"),
    "2-D table with kv_indptr": (dict(kv_indptr=CSR["kv_indptr"]), "kv_indptr"),
    "2-D table with last-page lengths": (dict(kv_last_page_lens=ints(2) + 1), "kv_last_page_lens"),
    "1-D table without kv_indptr": (dict(page_table=ints(3)), "kv_indptr"),
    "1-D table without lengths": (CSR | dict(seqlens_k=None), "seqlens_k", "kv_last_page_lens"),
    "1-D table with both lengths": (
        CSR | dict(kv_last_page_lens=ints(2) + 4),
        "seqlens_k",
        "kv_last_page_lens",
    ),
    "kv_indptr size": (CSR | dict(kv_indptr=ints(2)), "kv_indptr"),
    "kv_last_page_lens size": (CSR | dict(seqlens_k=None, kv_last_page_lens=ints(1)), "kv_last_page_lens"),
    "seqlens_k size": (dict(seqlens_k=ints(3)), "seqlens_k", "3", "2"),
    "q_offsets size": (dict(q_offsets=ints(1)), "q_offsets"),
    "q_offsets dtype": (dict(q_offsets=zeros(2, dtype=FP32)), "q_offsets"),
    "window_left": (dict(window_left=-2), "window_left", "2"),
    "window_right": (dict(window_right=-2), "window_right", "2"),
    "window_right under causal": (dict(window_right=-2, causal=True), "window_right"),
    "sink_tokens": (dict(sink_tokens=-1), "sink_tokens"),
    "negative cap": (dict(logits_soft_cap=-1.0), "logits_soft_cap"),
    "NaN cap": (dict(logits_soft_cap=math.nan), "logits_soft_cap"),
    "infinite scale": (dict(softmax_scale=math.inf), "softmax_scale"),
    "num_splits": (dict(num_splits=-1), "num_splits"),
    "batch_invariant with splits": (
        dict(batch_invariant=True, num_splits=2),
        "batch_invariant",
        "num_splits",
        "2",
    ),
    "fp8_matmul": (dict(fp8_matmul=True), "fp8_matmul", "float16"),
    "fp8_matmul with only the cache in FP8": (
        dict(fp8_matmul=True, **caches(3, 16, 2, 64, dtype=E4M3)),
        "fp8_matmul",
        r"q\b",
        "float16",
    ),
    "sink_logits size": (dict(sink_logits=torch.zeros(2)), "sink_logits"),
    "sink_logits dtype": (dict(sink_logits=ints(4)), "sink_logits", "float32"),
    "alibi_slopes size": (dict(alibi_slopes=torch.zeros(2)), "alibi_slopes"),
    "alibi_slopes rows": (dict(alibi_slopes=torch.zeros(3, 4)), "alibi_slopes"),
    "alibi_slopes dtype": (dict(alibi_slopes=ints(4)), "alibi_slopes"),
    "mask alone": (MASK | dict(mask_indptr=None), "mask_indptr"),
    "mask_indptr alone": (MASK | dict(custom_mask=None), "custom_mask"),
    "mask dtype": (MASK | dict(custom_mask=torch.ones(61)), "custom_mask", "bool"),
    "mask rank": (MASK | dict(custom_mask=torch.ones(61, 1).bool()), "custom_mask"),
    "mask_indptr size": (MASK | dict(mask_indptr=ints(2)), "mask_indptr"),
    "q_descale per query head": (dict(q_descale=torch.ones(4)), "q_descale"),
    "q_descale per page": (dict(q_descale=torch.ones(3, 1, 2)), "q_descale"),
    "descale dtype": (dict(k_descale=zeros(1)), "k_descale", "float32"),
    "descale empty": (dict(k_descale=torch.ones(0)), "k_descale"),
    "descale requests": (dict(k_descale=torch.ones(3, 2)), "k_descale"),
    "descale pages": (dict(v_descale=torch.ones(2, 1, 2)), "v_descale"),
    "descale tokens": (dict(v_descale=torch.ones(3, 8, 2)), "v_descale"),
    "descale rank": (dict(v_descale=torch.ones(3, 16, 2, 1, 1)), "v_descale"),
    "descale by token in E8M0": (dict(k_descale=zeros(3, 16, 2, dtype=E8M0)), "k_descale", "float8_e8m0fnu"),
    "group descale dtype": (dict(k_descale=zeros(3, 16, 2, 2)), "k_descale", "float16"),
    "group descale by page": (dict(k_descale=torch.ones(3, 1, 2, 2)), "k_descale", "16"),
    "no groups": (dict(v_descale=torch.ones(3, 16, 2, 0)), "v_descale", "G = 0"),
    "unequal groups": (dict(k_descale=torch.ones(3, 16, 2, 3)), "k_descale", "group size", "G = 3", "64"),
    "groups of 8": (dict(v_descale=torch.ones(3, 16, 2, 8)), "v_descale", "group size", "16"),
    "groups in a vectorized cache": (
        VECTORIZED | dict(k_descale=torch.ones(3, 16, 2, 2)),
        "k_descale",
        "linear",
    ),
    "q_descale in groups": (dict(q_descale=torch.ones(3, 16, 2, 2)), "q_descale"),
    "vectorized int8": (
        dict(k_cache=zeros(3, 2, 4, 16, 16, dtype=INT8), v_cache=zeros(3, 2, 1, 64, 16, dtype=INT8)),
        "k_cache",
        "int8",
        "linear",
    ),
    "int8 q": (dict(q=zeros(5, 4, 64, dtype=INT8), **caches(3, 16, 2, 64, dtype=INT8)), r"q\b", "int8"),
    "FP4 has two channels a byte": (caches(3, 16, 2, 64, dtype=FP4), "k_cache", "128", "64"),
    "E8M0 cache": (caches(3, 16, 2, 64, dtype=E8M0), "k_cache", "float8_e8m0fnu"),
    "q leaves out the tail": (dict(k_tail=zeros(3, 16, 2, 8)), "k_tail", "72", "64"),
    "tail dtype": (dict(v_tail=zeros(3, 16, 2, 16, dtype=E4M3)), "v_tail", "float8_e4m3fn"),
    "tail pages": (dict(v_tail=zeros(2, 16, 2, 8)), "v_tail"),
    "tail rank": (dict(v_tail=zeros(3, 2, 8)), "v_tail"),
    "tail size": (dict(v_tail=zeros(3, 16, 2, 12)), "v_tail", "12", "8"),
    "tail last stride": (dict(v_tail=strided(zeros(3, 16, 2, 8))), "v_tail", "stride"),
    "tail above the largest head": (dict(v_tail=zeros(3, 16, 2, 456)), "v_tail", "512"),
    "tail of a vectorized cache": (VECTORIZED | dict(v_tail=zeros(3, 16, 2, 8)), "v_tail", "linear"),
    "out_scale by head": (dict(out_scale=torch.ones(2)), "out_scale", "one value"),
    "out_scale dtype": (dict(out_scale=zeros(1)), "out_scale", "float32"),
    "negative chunk": (dict(attention_chunk=-1), "attention_chunk", "1"),
    "key_spans rows": (dict(key_spans=ints(2, 2)), "key_spans", "5"),
    "key_spans columns": (dict(key_spans=ints(5, 3)), "key_spans", "3"),
    "key_spans dtype": (dict(key_spans=torch.zeros(5, 2)), "key_spans", "float32"),
    "key_indices rank": (dict(key_indices=ints(5)), "key_indices"),
    "key_indices rows": (dict(key_indices=ints(2, 7)), "key_indices", "5"),
    "key_indices per query head": (dict(key_indices=ints(5, 4, 7)), "key_indices", "Hk"),
    "key_indices dtype": (dict(key_indices=ints(5, 7).short()), "key_indices", "int16"),
    "too many listed keys": (
        dict(key_indices=ints(5, 1).expand(5, 2**27), key_block_size=16),
        "key_indices",
        "key_block_size",
        "2147483647",
    ),
    "batch_invariant with huge blocks": (
        dict(batch_invariant=True, key_indices=ints(5, 1), key_block_size=65537),
        "batch_invariant",
        "key_block_size",
        "65536",
    ),
    "key_block_size 0": (dict(key_indices=ints(5, 7), key_block_size=0), "key_block_size", "0"),
    "key_block_size alone": (dict(key_block_size=4), "key_block_size", "key_indices"),
}

WRONG_ON_A_GPU = {
    "fp32": (dict(q=zeros(5, 4, 64, dtype=FP32), **caches(3, 16, 2, 64, dtype=FP32)), r"q\b", "float32"),
    "cache base": (dict(k_cache=zeros(3, 16, 2, 72)[..., 4:68]), "k_cache", "16"),
    "cache stride": (dict(v_cache=zeros(3, 16, 2, 68)[..., :64]), "v_cache", "16"),
    "quantized cache stride": (
        dict.fromkeys(["k_cache", "v_cache"], zeros(3, 16, 2, 66, dtype=INT8)[..., :64]),
        "k_cache",
        "4",
    ),
    "tail stride": (dict(v_tail=zeros(3, 16, 2, 12)[..., :8]), "v_tail", "16"),
}

WRONG_OUT = {
    "out rows": (dict(out=zeros(4, 4, 64)), "out"),
    "out size": (dict(out=zeros(5, 4, 32)), "out"),
    "out dtype": (dict(out=zeros(5, 4, 64, dtype=BF16)), "out"),
    "out last stride": (dict(out=strided(zeros(5, 4, 64))), "out", "stride"),
    "out rows share memory": (dict(out=zeros(1, 4, 64).expand(5, 4, 64)), "out", "share"),
    "lse transposed": (dict(lse=torch.zeros(5, 4)), "lse"),
    "lse dtype": (dict(lse=zeros(4, 5)), "lse", "float32"),
}

WRONG_APPEND = {
    "k heads": (dict(k=zeros(2, 4, 64)), r"k\b"),
    "k size": (dict(k=zeros(2, 2, 32)), r"k\b"),
    "v rows": (dict(v=zeros(3, 2, 64)), r"v\b"),
    "v size": (dict(v=zeros(2, 2, 32)), r"v\b"),
    "k dtype": (dict(k=zeros(2, 2, 64, dtype=torch.int16)), r"k\b"),
    "v dtype": (dict(v=zeros(2, 2, 64, dtype=FP32)), r"v\b"),
    "pool sizes differ": (dict(v_cache=zeros(2, 16, 2, 64)), "v_cache"),
    "slots size": (dict(slots=ints(3)), "slots"),
    "slots dtype": (dict(slots=torch.zeros(2)), "slots"),
    "descale per request": (dict(k_descale=torch.ones(2, 2)), "k_descale"),
    "descale pages": (dict(v_descale=torch.ones(2, 1, 2)), "v_descale"),
    "v alone": (dict(v_cache=None), "v_cache", r"only v\b"),
    "v_cache alone": (dict(v=None), "only v_cache"),
    "v_descale without v": (dict(v=None, v_cache=None, v_descale=torch.ones(1)), "v_descale"),
}

GOOD_V = dict(v=zeros(2, 2, 32), v_cache=zeros(3, 16, 2, 32, dtype=INT8), v_descale=torch.zeros(3, 16, 2, 1))
WRONG_QUANTIZE = {
    "x dtype": (dict(x=zeros(2, 2, 64, dtype=E4M3)), r"x\b", "float8_e4m3fn"),
    "x heads": (dict(x=zeros(2, 1, 64)), r"x\b"),
    "x leaves out the tail": (dict(tail=zeros(3, 16, 2, 8)), r"x\b", "72"),
    "16-bit cache": (dict(cache=zeros(3, 16, 2, 64)), "cache", "float16"),
    "vectorized cache": (dict(cache=zeros(3, 2, 4, 16, 16, dtype=E4M3)), "linear"),
    "descale rank": (dict(descale=torch.zeros(3, 16, 2)), "descale", "G"),
    "descale dtype": (dict(descale=zeros(3, 16, 2, 2)), "descale", "float16"),
    "group size": (dict(descale=torch.zeros(3, 16, 2, 8)), "descale", "group size"),
    "descale shared by slots": (
        dict(descale=torch.zeros(3, 1, 2, 2).expand(3, 16, 2, 2)),
        "descale",
        "share",
    ),
    "slots size": (dict(slots=ints(3)), "slots"),
    "tail dtype": (dict(tail=torch.zeros(3, 16, 2, 8)), "tail", "float32"),
    "global_descale by slot": (dict(global_descale=torch.ones(3, 16, 2)), "global_descale"),
    "global_descale dtype": (dict(global_descale=zeros(1)), "global_descale", "float32"),
    "v without its descale": (GOOD_V | dict(v_descale=None), "None for v_descale"),
    "v_tail alone": (dict(v_tail=zeros(3, 16, 2, 8)), r"None for v\b"),
    "v rows": (GOOD_V | dict(v=zeros(1, 2, 32)), r"v\b", "Dv"),
    "v dtype": (GOOD_V | dict(v=torch.zeros(2, 2, 32)), r"v\b", "float32"),
    "v leaves out its tail": (GOOD_V | dict(v_tail=zeros(3, 16, 2, 8)), r"v\b", "40"),
    "v_cache pages": (GOOD_V | dict(v_cache=zeros(2, 16, 2, 32, dtype=INT8)), "v_cache"),
    "v_cache dtype": (GOOD_V | dict(v_cache=zeros(3, 16, 2, 32, dtype=E4M3)), "v_cache", "int8"),
    "v_descale pages": (GOOD_V | dict(v_descale=torch.zeros(2, 16, 2, 1)), "v_descale"),
    "v_global_descale size": (GOOD_V | dict(v_global_descale=torch.ones(3)), "v_global_descale"),
}

WRONG_SELECT = {
    "q size": (dict(q=zeros(5, 4, 32)), r"q\b", "32", "64"),
    "two heads of keys": (dict(k_cache=zeros(3, 16, 2, 64)), "k_cache", "one head"),
    "vectorized cache": (dict(k_cache=zeros(3, 1, 8, 16, 8)), "k_cache", "linear"),
    "weights dtype": (dict(weights=zeros(5, 4)), "weights", "float32"),
    "weights shape": (dict(weights=torch.zeros(4, 5)), "weights"),
    "top_k 0": (dict(top_k=0), "top_k", "8192"),
    "top_k above the limit": (dict(top_k=8193), "top_k", "8193"),
    "no lengths": (dict(seqlens_k=None), "seqlens_k"),
    "key_counts by request": (dict(key_counts=ints(2)), "key_counts", "5"),
    "key_counts dtype": (dict(key_counts=torch.zeros(5)), "key_counts", "float32"),
    "group size": (dict(k_descale=torch.ones(3, 16, 1, 3)), "k_descale", "group size"),
}

WRONG_MERGE = {
    "outs rank": (dict(outs=zeros(5, 4, 64)), "outs"),
    "outs dtype": (dict(outs=ints(2, 5, 4, 64)), "outs"),
    "outs size": (dict(outs=zeros(2, 5, 4, 520)), "outs", "520", "512"),
    "lses transposed": (dict(lses=torch.zeros(2, 5, 4)), "lses"),
    "lses parts": (dict(lses=torch.zeros(3, 4, 5)), "lses"),
    "lses dtype": (dict(lses=zeros(2, 4, 5)), "lses", "float32"),
}


def each(table):
    cases = [pytest.param(changes, words, id=name) for name, (changes, *words) in table.items()]
    return pytest.mark.parametrize(("changes", "words"), cases)


@each(WRONG_PREFILL)
def test_batch_prefill(backend, changes, words):
    with raises_naming(*words):
        backend.run(good_batch(), **changes)


@each(WRONG_PREFILL)
def test_validate(changes, words):
    batch = good_batch().replace(**changes)
    with raises_naming(*words):
        fmha.validate(*batch.args, **batch.options)


@on(*GPU_LIKE)
@each(WRONG_ON_A_GPU)
def test_what_only_a_gpu_refuses(backend, changes, words):
    with raises_naming(*words):
        backend.run(good_batch(), **changes)


@on("cpu")
@each(WRONG_ON_A_GPU)
def test_the_cpu_takes_what_only_a_gpu_refuses(backend, changes, words):
    backend.check(good_batch(), **changes)


@each(WRONG_OUT)
def test_batch_prefill_out(backend, changes, words):
    batch, outputs = good_batch(), dict(out=zeros(5, 4, 64), lse=torch.zeros(4, 5)) | changes
    with raises_naming(*words):
        backend.batch_prefill_out(*batch.args, *outputs.values(), **batch.options)


def test_a_result_may_not_overwrite_the_indices(backend):
    batch, lse = good_batch(), torch.zeros(4, 5)
    seqlens_k = lse.view(torch.int32)[0, :2].copy_(batch.options["seqlens_k"])
    with raises_naming("lse", "seqlens_k"):
        backend.batch_prefill_out(*batch.args, zeros(5, 4, 64), lse, seqlens_k=seqlens_k)


@each(WRONG_APPEND)
def test_append_kv(backend, changes, words):
    good = dict(k=zeros(2, 2, 64), v=zeros(2, 2, 64), **caches(3, 16, 2, 64), slots=torch.arange(2))
    options = good | changes
    args = [options.pop(name) for name in good]
    with raises_naming(*words):
        backend.append_kv(*args, **options)


@each(WRONG_QUANTIZE)
def test_quantize_kv(backend, changes, words):
    pool = dict(cache=zeros(3, 16, 2, 64, dtype=INT8), descale=torch.zeros(3, 16, 2, 2))
    good = dict(x=zeros(2, 2, 64), **pool, slots=torch.arange(2))
    options = good | changes
    args = [options.pop(name) for name in good]
    with raises_naming(*words):
        backend.quantize_kv(*args, **options)


@each(WRONG_SELECT)
def test_select_keys(backend, changes, words):
    call = make_selection([2, 3], [20, 7], 4).replace(**changes)
    with raises_naming(*words):
        backend.select_keys(*call.args, **call.options)


@each(WRONG_MERGE)
def test_merge_states(backend, changes, words):
    args = dict(outs=zeros(2, 5, 4, 64), lses=torch.zeros(2, 4, 5)) | changes
    with raises_naming(*words):
        backend.merge_states(*args.values())
