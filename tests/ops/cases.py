"""The case list that every back end runs. A case is a dict of `make_batch` keywords."""

import random
from itertools import combinations, product

import torch

from fmha.testing import make_batch
from tests.helpers import BF16, E4M3, E4M3_FNUZ, E5M2, FP16


def axis(keyword, *values):
    return [{keyword: value} for value in values]


def joint_axis(keywords, *values):
    """Keywords that vary together; None leaves one out."""
    return [{k: v for k, v in zip(keywords.split(), row, strict=True) if v is not None} for row in values]


# What a GPU's plain kernels take. Where two axes set one keyword, the later one wins.
PLAIN_AXES = {
    "lengths": joint_axis(
        "q_lens kv_lens",
        ([1, 1, 1], [1, 64, 193]),  # decode
        ([70], [70]),  # prefill
        ([33, 0, 2, 1], [161, 9, 0, 17]),  # a chunk, then requests with no rows and no keys
        ([40, 5], [7, 130]),  # more rows than keys
    ),
    "heads": joint_axis("heads kv_heads", (2, 2), (6, 2), (4, 1), (7, 1)),
    "sizes": joint_axis("head_dim v_head_dim", (64, 64), (128, 128), (256, 256), (192, 128), (16, 80)),
    "dtype": axis("dtype", FP16, BF16),
    "table": joint_axis("table table_slack", ("block", 0), ("block", 3), ("csr", 0), ("csr_seqlens", 2)),
    "storage": joint_axis(
        "layout page_size table",
        ("nhd", 16, None),
        ("hnd", 5, None),
        ("fused", 128, None),
        ("interleaved", 48, None),
        ("flat", 1, None),
        ("nhd", 1, "csr_tokens"),
    ),
    "window": joint_axis(
        "causal window_left window_right sink_tokens",
        (False, None, None, None),
        (True, None, None, None),
        (True, 20, 9, None),
        (True, 33, None, 4),
        (False, 6, 11, 70),
        (False, None, 3, None),
    ),
    "shift": axis("shift", None, -20, 45),
    "sinks": axis("sinks", False, True),
    "scale": axis("softmax_scale", None, 0.3, -0.1, 0.0),
    "descales": joint_axis(
        "q_descale k_descale v_descale",
        (None, None, None),
        ("tensor", "head", "request"),
        ("head", "request", "tensor"),
        ("request", "tensor", "head"),
    ),
    "splits": axis("num_splits", 0, 1, 3),
    "indices": axis("index_dtype", torch.int32, torch.int64),
    "padding": axis("padding_rows", 0, 3),
}

# Every option. Most of these cases take the generic kernel or the one for short prefills.
OPTION_AXES = PLAIN_AXES | {
    "dtype": joint_axis(
        "dtype cache_dtype",
        (FP16, None),
        (BF16, None),
        (FP16, E4M3),
        (BF16, E4M3_FNUZ),
        (E4M3, E4M3),
        (E4M3_FNUZ, E4M3_FNUZ),
        (E4M3, E4M3_FNUZ),
    ),
    "storage": [
        *PLAIN_AXES["storage"],
        *joint_axis("layout page_size", ("vectorized", 16), ("vectorized", 48)),
    ],
    "descales": [
        *PLAIN_AXES["descales"],
        *joint_axis(
            "k_descale v_descale", ("page", "token"), ("token", "page"), (None, "page"), ("token", None)
        ),
    ],
    "cap": axis("logits_soft_cap", 0.0, 1.5),
    "alibi": axis("alibi", None, "head", "request"),
    "mask": axis("mask_density", None, 0.6),
}

# Chunks, spans, key lists, E5M2 and large heads, against a few of each kind of the other options.
CHOICE_AXES = {
    "lengths": joint_axis("q_lens kv_lens", ([1, 1], [150, 9]), ([19, 0, 2], [70, 9, 0]), ([9], [5])),
    "heads": joint_axis("heads kv_heads", (2, 2), (6, 2), (5, 1)),
    "sizes": joint_axis(
        "head_dim v_head_dim v_inside_k", (64, 64, None), (80, 48, True), (576, 512, True), (272, 288, None)
    ),
    "dtype": joint_axis("dtype cache_dtype", (FP16, None), (BF16, None), (BF16, E5M2), (E5M2, E4M3)),
    "storage": joint_axis(
        "layout page_size table", ("nhd", 16, "block"), ("hnd", 5, "csr"), ("flat", 1, "csr_tokens")
    ),
    "window": joint_axis(
        "causal window_left sink_tokens shift",
        (False, None, None, None),
        (True, None, None, None),
        (True, 20, 4, -3),
    ),
    "chunk": axis("attention_chunk", 0, 7, 64),
    "spans": axis("spans", False, True),
    "lists": joint_axis("lists key_block_size", (None, None), ("shared", None), ("head", None), ("head", 6)),
    "scores": joint_axis(
        "logits_soft_cap alibi mask_density sinks k_descale v_descale",
        (None,) * 6,
        (1.5, "request", 0.6, None, None, None),
        (None, None, None, True, "token", "head"),
    ),
    "splits": axis("num_splits", 0, 1, 3),
    "indices": joint_axis("index_dtype padding_rows", (torch.int32, 0), (torch.int64, 3)),
}


def pairwise(axes):
    """Cases in which any two values of any two axes meet at least once. The list is the same on every run."""
    choose = random.Random(0)
    values = [[(name, i) for i in range(len(choices))] for name, choices in axes.items()]
    unmet = {frozenset(pair) for a, b in combinations(values, 2) for pair in product(a, b)}
    while unmet:
        row = sorted(min(unmet, key=sorted))
        for candidates in choose.sample(values, len(values)):
            if not any(value in row for value in candidates):
                candidates = choose.sample(candidates, len(candidates))
                row.append(max(candidates, key=lambda new: sum({new, old} in unmet for old in row)))
        unmet -= set(map(frozenset, combinations(row, 2)))
        picked = dict(row)
        yield {keyword: value for name in axes for keyword, value in axes[name][picked[name]].items()}


CASES = {
    **{f"plain-{i}": case | {"seed": i} for i, case in enumerate(pairwise(PLAIN_AXES))},
    **{f"options-{i}": case | {"seed": i} for i, case in enumerate(pairwise(OPTION_AXES))},
    **{f"choice-{i}": case | {"seed": i} for i, case in enumerate(pairwise(CHOICE_AXES))},
}


def build(q_lens, kv_lens, shift=None, sinks=False, alibi=None, spans=False, lists=None, **keywords):
    """`make_batch`, plus the options whose values depend on the case's sizes."""
    heads, draw = keywords["heads"], torch.Generator().manual_seed(1)
    if shift is not None:
        keywords["q_offsets"] = [n - m + shift for m, n in zip(q_lens, kv_lens, strict=True)]
    if sinks:
        keywords["sink_logits"] = 2 + 2 * torch.randn(heads, generator=draw)
    if alibi:
        shape = (heads,) if alibi == "head" else (len(q_lens), heads)
        keywords["alibi_slopes"] = 0.1 * torch.rand(shape, generator=draw)
    rows, keys = sum(q_lens) + keywords.get("padding_rows", 0), max(kv_lens)
    if spans:
        firsts = torch.randint(-5, keys, (rows, 1), generator=draw)
        lasts = firsts + torch.randint(-5, 30, (rows, 1), generator=draw)
        keywords["key_spans"] = torch.cat([firsts, lasts], dim=1).to(keywords["index_dtype"])
    if lists:  # with repeats, and with entries on either side of the keys
        block_size = keywords.get("key_block_size", 1)
        shape = (rows, *[keywords["kv_heads"]] * (lists == "head"), 70 // block_size)
        drawn = torch.randint(-1, keys // block_size + 2, shape, generator=draw)
        keywords["key_indices"] = drawn.to(keywords["index_dtype"])
    return make_batch(q_lens, kv_lens, **keywords)
