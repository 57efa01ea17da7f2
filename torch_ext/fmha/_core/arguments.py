"""Converts a caller's arguments to the types of the ops' schemas, or raises an error that names one."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy

from fmha._core.memory import require_within_storage

# Tensors that may come as lists, by the dtype that such a list gets. The others hold indices.
_DESCALES = ("q_descale", "k_descale", "v_descale", "out_scale", "global_descale", "v_global_descale")
_PER_HEAD = frozenset(("sink_logits", "alibi_slopes"))
_LIST_DTYPES = {"custom_mask": torch.bool} | dict.fromkeys((*_DESCALES, *_PER_HEAD), torch.float32)
_ONLY_TENSORS = (
    *("q", "k", "v", "x", "weights", "attn_mask", "out", "lse", "outs", "lses"),
    *("k_cache", "v_cache", "k_tail", "v_tail", "cache", "descale", "tail"),
)
_HINTS = ("max_seqlen_q", "max_seqlen_k")
_TYPE_DESCRIPTIONS = {int: "an integer of up to 64 bits", float: "a number", bool: "True or False"}


def convert_arguments(
    function: str, names: Sequence[str], tensors: tuple[Any, ...], types: Mapping[str, type], options: Any
) -> tuple[tuple[Any, ...], Any]:
    """Converts an op's positional tensors, which have `names`, and its options, which `types` lists.

    The first tensor gives the device of any that has to be made. An option of None has its default. This is
    on the path of every call, so arguments of the usual types pass with few tests.
    """
    for value in tensors:
        if type(value) is not Tensor and (value is not None or value is tensors[0]):
            tensors = tuple(_tensor(name, x, tensors[0]) for name, x in zip(names, tensors, strict=False))
            break
    converted = options.copy()
    for name, value in options.items():
        if (kind := type(value)) is types.get(name):
            if kind is not int:
                if name not in _PER_HEAD:
                    continue
            elif is_dynamo_compiling() or -(2**63) <= value < 2**63:  # Dynamo may not know the value
                continue
        elif name not in types:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")
        if value is None:
            del converted[name]
        elif types[name] is Tensor:
            converted[name] = _tensor(name, value, tensors[0])
        else:
            converted[name] = convert_scalar(name, types[name], value)
    return tensors, converted


def convert_scalar(name: str, wanted: type, value: Any) -> Any:
    if isinstance(value, int | torch.SymInt) and wanted is int:
        if isinstance(value, torch.SymInt) or -(2**63) <= value < 2**63:
            return value
    elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return wanted(value)
    elif isinstance(value, Tensor) and name in _HINTS:
        return 0  # reading it would wait for its device, and break a compiled graph or a CUDA graph
    elif isinstance(value, Tensor | np.ndarray | np.generic):
        if value.reshape(-1).shape == (1,):
            return convert_scalar(name, wanted, value.item())
    elif isinstance(value, int | float) and (wanted is float or (wanted is bool and value in (0, 1))):
        return wanted(value)
    elif isinstance(value, Proxy):
        return value
    _refuse(name, _TYPE_DESCRIPTIONS[wanted], value)


def _tensor(name: str, value: Any, like: Tensor) -> Any:
    if isinstance(value, Tensor):
        if name not in _PER_HEAD or value.dtype == torch.float32 or not value.is_floating_point():
            return value
        if not is_compiling():
            require_within_storage(name, value)
        return value.float()
    if isinstance(value, Proxy) or (value is None and value is not like):
        return value
    if name in _ONLY_TENSORS:
        _refuse(name, "a tensor", value)
    dtype = _LIST_DTYPES.get(name, torch.int64)
    if name in _DESCALES and isinstance(value, int | float | np.number):
        return torch.full((1,), float(value), dtype=dtype, device=like.device)
    entries = {torch.int64: "integers", torch.bool: "bools"}.get(dtype, "numbers")
    wanted = f"a tensor{', a number' * (name in _DESCALES)} or a list of {entries} with rows of one length"
    if not isinstance(value, list | tuple | range | np.ndarray):
        _refuse(name, wanted, value)
    try:
        made = torch.tensor(value, dtype=dtype if dtype == torch.float32 else None, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        _refuse(name, wanted, value)
    if made.numel() and _kind(made.dtype) != _kind(dtype):
        _refuse(name, wanted, value)
    return made.to(like.device, dtype)


def _kind(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype == torch.bool, dtype.is_floating_point, dtype.is_complex


def _refuse(name: str, wanted: str, value: Any) -> NoReturn:
    if isinstance(value, Tensor | np.ndarray):
        got = f"{type(value).__name__} of {value.dtype} {list(value.shape)}"
    else:
        got = " ".join(reprlib.repr(value).split())
    raise RuntimeError(f"fmha: {name} must be {wanted}, got {got}")
