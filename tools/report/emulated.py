"""What the emulator counts on the benchmark's workloads: bf16, causal, D = 128, pages of 16.

KV heads are independent, so this runs one of the eight, with its four query heads, on an eighth of
the device. Where requests are all alike and only ratios are counted, it runs one of them.
"""

from collections.abc import Iterator
from typing import Any

import torch

from fmha.testing import make_batch
from tools.emulator import EmulatedDevice, emulate

_GROUP, _HEAD_SIZE, _KEY_BYTES = 4, 128, 2 * 128 * 2
_UNITS = 304 // 8
_WORKLOADS = {
    "prefill": [(1024, 1024)],
    "chunk": [(256, 4096)],
    "ragged": [(17 + 13 * i, 17 + 13 * i) for i in range(16)],
    "speculate": [(4, 2048)],
    "decode": [(1, 2048)],
}
_UNEVEN_WORKLOADS = {"long": [(1, 131072)], "mixed": [(2048, 2048)] + 63 * [(1, 8192)]}

Row = tuple[str, dict[str, float]]


def _counts(
    device: EmulatedDevice, requests: list[tuple[int, int]], head_dim: int = _HEAD_SIZE, **options: Any
) -> Any:
    q_lens, kv_lens = zip(*requests, strict=True)
    shape: dict[str, Any] = {
        "heads": _GROUP,
        "kv_heads": 1,
        "head_dim": head_dim,
        "dtype": torch.bfloat16,
        "causal": True,
    }
    batch = make_batch(q_lens, kv_lens, **shape | options)
    device(*batch.args, **batch.options)
    return device.counts


def workload_rows(target: str) -> Iterator[Row]:
    device = emulate(target, compute_units=_UNITS)
    for name, requests in (_WORKLOADS | (_UNEVEN_WORKLOADS if target == "gfx942" else {})).items():
        counts = _counts(device, requests)
        pairs = sum(q_len * (2 * kv_len - q_len + 1) // 2 for q_len, kv_len in requests)
        least_bytes = sum(kv_len for _, kv_len in requests) * _KEY_BYTES
        row = {
            "useful %": round(100 * pairs * _GROUP * 2 * _HEAD_SIZE / counts.multiply_adds, 1),
            "bytes/least": round(counts.cache_bytes / least_bytes, 2),
        }
        if name in _UNEVEN_WORKLOADS:
            row["block/fair share"] = round(counts.most_block_cache_bytes / (least_bytes / _UNITS), 2)
        yield f"{target} {name}", row


def bank_rows(target: str) -> Iterator[Row]:
    """The planner's few reads are counted too."""
    device = emulate(target, count_bank_conflicts=True)
    for head_dim in (64, 128, 256):
        calls = [
            _counts(device, [(40, 70), (1, 70)], head_dim, layout=layout) for layout in ("nhd", "vectorized")
        ]
        yield f"{target} D = {head_dim}", {"bank conflicts": sum(counts.bank_conflicts for counts in calls)}
