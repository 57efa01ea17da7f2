"""The typed header of a saved case: JSON under one key of a safetensors file's metadata."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from fmha._schema import operator, written_names

from .placement import Placement

KEY = "fmha_case"  # one key, since safetensors writes several in an order that changes from run to run
VERSION = 1

_OP = operator("batch_prefill_out")
_OPTIONS = [argument for argument in _OP._schema.arguments if argument.kwarg_only]
_SCALAR_TYPES = {"bool": bool, "int": int, "float": float}  # a SymInt's type reads as int


def _type_name(argument: Any) -> str:
    return str(argument.type).removeprefix("Optional[").removesuffix("]")


OUTPUTS = written_names(_OP)
INPUTS = tuple(a.name for a in _OP._schema.arguments if not a.kwarg_only and a.name not in OUTPUTS)
OPTIONAL_TENSORS = tuple(a.name for a in _OPTIONS if _type_name(a) == "Tensor")
TENSORS = (*INPUTS, *OUTPUTS, *OPTIONAL_TENSORS)
# Type and default. A file holds all that the op had when it was saved; later ones take their defaults.
SCALARS: dict[str, tuple[type, Any]] = {
    a.name: (_SCALAR_TYPES[_type_name(a)], a.default_value) for a in _OPTIONS if a.name not in TENSORS
}

# More than the op accepts, so that a call with a wrong dtype can be saved too.
_DTYPE_NAMES = """
    bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
_ACCEPTED: dict[type, Any] = {bool: (bool, numpy.bool_), int: numbers.Integral, float: numbers.Real}
_INT64 = range(-(2**63), 2**63)


@dataclass(frozen=True)
class Header:
    device: str  # where the call ran: "cpu" or "cuda"
    scalars: dict[str, Any]
    placements: dict[str, Placement]

    def to_json(self) -> str:
        tensors = {
            name: vars(placement) | {"dtype": str(placement.dtype).removeprefix("torch.")}
            for name, placement in self.placements.items()
        }
        return json.dumps(
            {"version": VERSION, "device": self.device, "options": self.scalars, "tensors": tensors}
        )

    @classmethod
    def from_json(cls, text: str) -> "Header":
        """Raises ValueError if a field is unknown or mistyped, or is missing and not an option."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the header is not JSON ({error})") from None
        version = fields.get("version") if isinstance(fields, dict) else None
        if type(version) is not int or version != VERSION:
            raise ValueError(f"the format version is {version!r:.40}, and this fmha reads version {VERSION}")
        _check_keys("the header", fields, ("version", "device", "options", "tensors"))
        _check_keys("options", fields["options"], (), tuple(SCALARS))
        _check_keys("tensors", fields["tensors"], INPUTS, TENSORS)
        if "lse" in fields["tensors"] and "out" not in fields["tensors"]:
            raise ValueError("tensors has lse but no out")
        if not (isinstance(fields["device"], str) and fields["device"].isidentifier()):
            raise ValueError(f"device is {fields['device']!r:.40}, not a device type")
        placements = {name: _placement(name, given) for name, given in fields["tensors"].items()}
        return cls(fields["device"], typed_scalars(fields["options"]), placements)


def typed_scalars(options: Mapping[str, Any]) -> dict[str, Any]:
    """Every scalar option as its plain Python type, with defaults for those left out."""
    scalars: dict[str, Any] = {}
    for name, (kind, default) in SCALARS.items():
        value = options.get(name, default)
        if value is None and default is None:
            scalars[name] = None
            continue
        if not isinstance(value, _ACCEPTED[kind]) or (kind is not bool and isinstance(value, bool)):
            raise ValueError(f"option {name} is {value!r:.40}, not of type {kind.__name__}")
        if isinstance(value, numbers.Integral) and int(value) not in _INT64:
            raise ValueError(f"option {name} does not fit in 64 bits")
        scalars[name] = kind(value)
    return scalars


def _check_keys(what: str, fields: Any, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{what} is not a JSON object")
    if unknown := [key for key in fields if key not in (*required, *optional)]:
        raise ValueError(f"{what} has the unknown field {unknown[0]!r:.40}")
    if missing := [key for key in required if key not in fields]:
        raise ValueError(f"{what} lacks {missing[0]}")


def _placement(name: str, fields: Any) -> Placement:
    _check_keys(f"tensor {name}", fields, ("dtype", "shape", "strides", "buffer", "offset"))
    dtype = DTYPES.get(str(fields["dtype"]))
    if dtype is None:
        raise ValueError(f"tensor {name} has the unknown dtype {fields['dtype']!r:.40}")
    shape, strides, buffer, offset = fields["shape"], fields["strides"], fields["buffer"], fields["offset"]
    if not (isinstance(shape, list) and isinstance(strides, list) and len(shape) == len(strides)):
        raise ValueError(f"tensor {name} needs a shape and strides of one length")
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, *strides, buffer, offset)):
        raise ValueError(f"tensor {name} has a size, stride, buffer or offset that is not a count")
    if offset % dtype.itemsize:
        raise ValueError(f"tensor {name} starts inside an element, at byte {offset}")
    return Placement(dtype, tuple(shape), tuple(strides), buffer, offset)
