"""What the Python kernels need to know of the ops' schemas."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

WRITING_OPS = ("batch_prefill_out", "append_kv")


def operator(name: str) -> Any:
    return getattr(torch.ops.fmha, name).default


@cache
def _argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_names(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


@cache
def written_positions(op: Any) -> tuple[int, ...]:
    return tuple(map(_argument_names(op).index, written_names(op)))


def keyword_defaults(op: Any) -> dict[str, Any]:
    return {a.name: a.default_value for a in op._schema.arguments if a.kwarg_only}


def by_name(op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_argument_names(op), args, strict=False), **options)


def written_tensors(op: Any, call: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: call[name] for name in written_names(op) if call.get(name) is not None}
