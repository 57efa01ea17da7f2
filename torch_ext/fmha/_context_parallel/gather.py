"""An all-gather of partial results that every rank joins, whether or not it could compute its own."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from fmha._utils.errors import one_line

Result = tuple[Tensor, Tensor]

_REPORT_BYTES = 512
_FAILED = "failed: "


def gather_results(
    compute: Callable[[], Result], blank: Callable[[], Result], group: dist.ProcessGroup | None
) -> Result:
    """Every rank's `compute()`, stacked.

    A rank that raised and left would have its next batch paired with the others' present one. So the ranks
    first compare reports, and raise together. A group that cannot do so on the host would have to wait for
    the GPU; there the failed rank sends NaN, shaped like `blank()`, before it raises.
    """
    on_host = _has_cpu_backend(group)
    try:
        out, lse = compute()
        stacks = _empty_stack(out, group), _empty_stack(lse, group)
    except Exception as error:
        if on_host:
            _exchange(_FAILED + one_line(error), group)
        else:
            for part in blank():
                _gather(_empty_stack(part, group), part.fill_(torch.nan), group)
        raise
    if on_host:
        _check_agreement(f"has an out of {out.dtype} {list(out.shape)} on {out.device.type}", group)
    return _gather(stacks[0], out, group), _gather(stacks[1], lse, group)


def _has_cpu_backend(group: dist.ProcessGroup | None) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def _check_agreement(own: str, group: dist.ProcessGroup | None) -> None:
    reports = _exchange(own, group)
    if others := [f"rank {rank} {report}" for rank, report in enumerate(reports) if report != own]:
        raise RuntimeError(f"fmha: {'; '.join(others)}; this rank {own}")


def _exchange(report: str, group: dist.ProcessGroup | None) -> list[str]:
    text = bytearray(report.encode(errors="replace")[:_REPORT_BYTES].ljust(_REPORT_BYTES))
    own = torch.frombuffer(text, dtype=torch.uint8)
    rows = _gather(_empty_stack(own, group), own, group).tolist()
    return [bytes(row).decode(errors="replace").rstrip() for row in rows]


def _empty_stack(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return part.new_empty((dist.get_world_size(group), *part.shape))


def _gather(stack: Tensor, part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    dist.all_gather(list(stack), part.detach().contiguous(), group=group)
    return stack
