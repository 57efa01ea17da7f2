"""Eager attention's mask, whose rows x keys values are computed only if the model itself reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fmha import ops


class Pattern(NamedTuple):
    """A mask as the op takes it, and what its values would be."""

    options: ops.Options
    # A row sees a key only if both of these allow that.
    visible: Tensor | None = None  # bool, and broadcasts to [B, 1, rows, keys]
    causal: bool = False  # the last row is aligned with the last key
    # Whether a row may see no key, and must then average the values as it does in eager attention.
    averages_empty_rows: bool = False


class LazyMask(Tensor):
    """An additive `[B, 1, rows, keys]` mask. Most models only pass it on, and the op then takes `pattern`.

    Others slice it, add to it or attend with it themselves. Any such use gets `dense`, a plain tensor. The
    model may change that in place, so from then on it is what the op is given too.
    """

    pattern: Pattern
    sizes: tuple[int, ...]  # its shape, which would take a call of `__torch_function__`
    dense: Tensor | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.contiguous:  # as `generate` asks with a static cache; `dense` will be
            return args[0]
        if func is Tensor.to and _only_moves(*args, **kwargs):  # as a device map does before each layer
            return _moved(*args)
        return func(*computed(args), **{name: computed(value) for name, value in kwargs.items()})


# What models and torch.compile ask of a tensor without needing its values. One that is missing here costs
# time, but changes no result.
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad is_leaf is_mkldnn is_nested is_quantized is_sparse "
    "_base"
)
_METHODS = "size dim stride storage_offset untyped_storage is_floating_point is_conj is_neg _is_view"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)),
    *(getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)),
)


def lazy_mask(pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> LazyMask:
    # Code that bypasses `__torch_function__` finds NaN, which cannot pass for a mask.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.pattern, mask.sizes, mask.dense = pattern, tuple(shape), None
    return mask


def _only_moves(mask: Tensor, target: Any = None, *others: Any, **options: Any) -> bool:
    is_device = (
        isinstance(target, str | int | torch.device) and not others and set(options) <= {"non_blocking"}
    )
    return is_device and isinstance(mask, LazyMask) and mask.dense is None


def _moved(mask: LazyMask, device: Any) -> LazyMask:
    if torch.device(device) == mask.device:
        return mask
    options, visible = tree_map_only(Tensor, lambda x: x.to(device), mask.pattern[:2])
    pattern = mask.pattern._replace(options=options, visible=visible)
    return lazy_mask(pattern, mask.shape, mask.dtype, device)


def computed(value: Any) -> Any:
    """`value`, with a plain tensor in place of each lazy mask."""
    if type(value) in (list, tuple):
        return type(value)([computed(item) for item in value])
    if not isinstance(value, LazyMask):
        return value
    if value.dense is None:
        causal, visible, (rows, keys) = value.pattern.causal, value.pattern.visible, value.shape[2:]
        hidden = torch.finfo(value.dtype).min
        dense = torch.full(value.shape, hidden if causal else 0, dtype=value.dtype, device=value.device)
        if causal:
            dense.triu_(keys - rows + 1)
        value.dense = dense if visible is None else dense.masked_fill_(~visible, hidden)
    return value.dense
