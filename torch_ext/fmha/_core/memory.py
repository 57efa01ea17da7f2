"""Checks tensors for overlap and against the size of their storage. Nothing here reads their elements."""

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_SEARCH_STEPS = 1 << 16


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int  # in elements, as the strides are
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def layout_of(x: Tensor) -> Layout:
    return Layout(x.dtype, int(x.storage_offset()), x.shape, x.stride())


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def require_within_storage(name: str, x: Tensor) -> None:
    """The same check as the ops make, for a tensor that torch reads first and would crash on."""
    elements = span(x.shape, x.stride())
    needed, held = (x.storage_offset() + elements) * x.element_size(), x.untyped_storage().nbytes()
    if elements and needed > held:
        raise RuntimeError(
            f"fmha: {name} is larger than its storage: shape {list(x.shape)} needs {needed} bytes, got {held}"
        )


def share_bytes(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage() and layouts_overlap(layout_of(a), layout_of(b))


@lru_cache(maxsize=4096)
def layouts_overlap(a: Layout, b: Layout) -> bool:
    """Whether two views of one storage share a byte. It says yes if a short search cannot tell."""
    try:
        return bool(np.shares_memory(_array(a), _array(b), _MAX_SEARCH_STEPS))  # type: ignore[arg-type]
    except (RuntimeError, OverflowError):  # numpy's TooHardError is the former
        return True


def _array(layout: Layout) -> np.ndarray:
    """An array with that layout in a storage at address 1, as numpy takes no null pointer."""
    size = layout.dtype.itemsize
    interface = {
        "data": (1 + layout.offset * size, True),
        "shape": tuple(layout.shape),
        "strides": tuple(stride * size for stride in layout.strides),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
