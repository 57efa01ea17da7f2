"""What the emulator counts on the benchmark's workloads: bf16, causal, D = 128, pages of 16.

KV heads are independent, so this runs one of the eight, with its four query heads, on an eighth of
the device. Where requests are all alike and only ratios are counted, it runs one of them.
"""

from collections.abc import Iterator
from typing import Any

from fmha.bench.workloads import Shape, Workload, parse_requests
from fmha.testing import make_batch
from tools.emulator import EmulatedDevice, emulate

_SHAPE = Shape(heads=4, kv_heads=1)
_KEY_BYTES = 2 * _SHAPE.head_dim * _SHAPE.dtype.itemsize
_UNITS = 304 // 8
_WORKLOADS = ("prefill", "chunk", "ragged", "speculate", "decode")  # the others have shapes of their own
_UNEVEN_WORKLOADS = ("long", "mixed")

Row = tuple[str, dict[str, float]]


def _counts(device: EmulatedDevice, q_lens: list[int], kv_lens: list[int], **options: Any) -> Any:
    batch = make_batch(q_lens, kv_lens, **vars(_SHAPE) | options)
    device(*batch.args, **batch.options)
    return device.counts


def workload_rows(target: str) -> Iterator[Row]:
    device = emulate(target, compute_units=_UNITS)
    for name in (*_WORKLOADS, *(_UNEVEN_WORKLOADS if target == "gfx942" else ())):
        requests = parse_requests(name, on_gpu=False)
        workload = Workload(name, requests[:1] if len(set(requests)) == 1 else requests, _SHAPE)
        counts = _counts(device, workload.q_lens, workload.kv_lens)
        least_bytes = sum(workload.kv_lens) * _KEY_BYTES
        row = {
            "useful %": round(100 * workload.flops / (2 * counts.multiply_adds), 1),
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
            _counts(device, [40, 10, 1], [70, 70, 70], head_dim=head_dim, layout=layout)
            for layout in ("nhd", "vectorized")
        ]
        yield f"{target} D = {head_dim}", {"bank conflicts": sum(counts.bank_conflicts for counts in calls)}
    latent = dict(head_dim=576, v_head_dim=512, heads=16)
    calls = [
        _counts(device, [3, 1], [70, 70], **latent, v_inside_k=True),
        _counts(device, [3], [70], **latent),
        _counts(device, [9, 1], [70, 70], head_dim=512),
        *(_counts(device, [9], [70], head_dim=size, batch_invariant=True) for size in (128, 256)),
    ]
    yield f"{target} split-D", {"bank conflicts": sum(counts.bank_conflicts for counts in calls)}
