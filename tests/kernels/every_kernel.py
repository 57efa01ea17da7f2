"""Calls that between them launch every kernel of a GPU build. tests/stand_in holds them to that."""

from functools import partial
from itertools import product

import torch

from fmha.testing import make_batch
from tests.helpers import BF16, E4M3, FP16, assert_same_bits


def _attention(backend, **options):
    """A prefill for the large tile or wgmma, a decode for the small one, and splits to combine."""
    backend.check(make_batch([150, 1], [200, 300], heads=2, kv_heads=1, causal=True, num_splits=2, **options))


def _append(backend):
    k, v = torch.randn(2, 3, 2, 64).half()
    caches = torch.zeros(2, 2, 4, 2, 64, dtype=FP16)
    expected, slots = caches.clone(), torch.tensor([5, 0, 7])
    expected.flatten(1, 2)[:, slots] = torch.stack([k, v])
    backend.append_kv(k, v, *caches, slots)
    assert_same_bits(caches, expected)


def _merge(backend):
    outs, lses = torch.randn(3, 5, 2, 64).half(), torch.randn(3, 2, 5)
    out, lse = (x.to(outs.device) for x in backend.merge_states(outs, lses))
    torch.testing.assert_close(out, (lses.softmax(0).mT[..., None] * outs).sum(0).half())
    torch.testing.assert_close(lse, lses.logsumexp(0))


_DTYPES = {"fp16": FP16, "bf16": BF16}
_PATHS = {"plain": {}, "general": dict(cache_dtype=E4M3, v_descale="token")}

CALLS = {
    f"{dtype}-{size}-{path}": partial(_attention, dtype=_DTYPES[dtype], head_dim=size, **_PATHS[path])
    for dtype, size, path in product(_DTYPES, (64, 128, 256), _PATHS)
} | {"append_kv": _append, "merge_states": _merge}
