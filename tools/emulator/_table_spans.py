"""Which page-table entries each request may read, worked out apart from the kernels' own bound."""

from torch import Tensor

from fmha._core.memory import require_within_storage

_MOST_REQUESTS = 1 << 24  # the op's own limit


def table_spans(tensors: dict[str, Tensor]) -> list[tuple[int, int]]:
    """Byte ranges from each request's entry 0 to its `max_page_table_idx`.

    Arguments of the wrong shape or size give no ranges; the op refuses those before it launches anything.
    """
    try:
        for name in tensors.keys() & {"seqlens_k", "kv_indptr"}:
            require_within_storage(name, tensors[name])
        return _spans(tensors)
    except (IndexError, KeyError, RuntimeError, TypeError, ZeroDivisionError):
        return []


def _spans(tensors: dict[str, Tensor]) -> list[tuple[int, int]]:
    table, cache = tensors["page_table"], tensors["k_cache"]
    page_size = {3: 1, 4: cache.shape[1], 5: cache.shape[-2]}[cache.dim()]
    requests = tensors["cu_seqlens_q"].numel() - 1
    if requests > _MOST_REQUESTS:
        return []
    entry_bytes = table.element_size()
    step = table.stride(-1) * entry_bytes
    lengths = tensors["seqlens_k"].tolist() if "seqlens_k" in tensors else None
    indptr = tensors["kv_indptr"].tolist() if table.dim() == 1 else []

    spans = []
    for request in range(requests):
        if indptr:
            begin, owned = indptr[request] * step, indptr[request + 1] - indptr[request]
        else:
            begin, owned = request * table.stride(0) * entry_bytes, table.shape[1]
        entries = owned if lengths is None else -(-lengths[request] // page_size)
        end = begin + (entries - 1) * step + entry_bytes
        readable = 0 < entries <= owned and 0 <= begin < end < 2**63
        spans.append((int(begin), int(end)) if readable else (0, 0))
    return spans
