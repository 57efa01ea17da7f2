"""Validates the JSON header of a saved case. Only loading imports this, so saving does not need msgspec."""

import json
from typing import Annotated, Any, Literal

import msgspec

from .case_header import DTYPES, INPUTS, SCALARS, TENSORS, VERSION, Header
from .placement import Placement

_MAX_MESSAGE_LENGTH = 200

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_DeviceType = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*\Z")]


def _json_object(name: str, fields: list[Any]) -> Any:
    """Each field is `(name, type)`, or `(name, type, default)` if a file may leave it out."""
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


def _option_field(name: str, kind: type, default: Any) -> tuple[str, Any, Any]:
    checked: Any = _Int64 if kind is int else kind
    return name, checked | None if default is None else checked, default


_Tensor = _json_object(
    "Tensor",
    [
        ("dtype", Literal[tuple(DTYPES)]),
        ("shape", tuple[_Count, ...]),
        ("strides", tuple[_Count, ...]),
        ("buffer", _Count),
        ("offset", _Count),
    ],
)
_Tensors = _json_object("Tensors", [(x, _Tensor) if x in INPUTS else (x, _Tensor, None) for x in TENSORS])
_Options = _json_object("Options", [_option_field(name, *field) for name, field in SCALARS.items()])
_Header = _json_object(
    "Header",
    [
        ("version", int),
        ("device", _DeviceType),
        ("options", _Options),
        ("tensors", _Tensors),
        ("exact_mask", bool, False),
    ],
)


def parse_header(text: str) -> Header:
    """Raises ValueError if a field is unknown or has the wrong type, or if a required one is missing."""
    try:
        fields = json.loads(text)  # msgspec's own parser refuses Infinity and NaN, which options may be
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the header is not JSON ({error})") from None
    # The version comes first, because another version's fields would be reported as unknown.
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise ValueError(f"the format version is {version!r:.40}, and this fmha reads version {VERSION}")
    try:
        header = msgspec.convert(fields, _Header)
    except msgspec.ValidationError as error:
        cause = str(error).encode("unicode_escape").decode()  # it may quote any text from the file
        raise ValueError(f"the header is invalid: {cause:.{_MAX_MESSAGE_LENGTH}}") from None
    placements = {name: _placement(name, getattr(header.tensors, name)) for name in fields["tensors"]}
    if "lse" in placements and "out" not in placements:
        raise ValueError("tensors has lse but no out")
    return Header(header.device, msgspec.structs.asdict(header.options), placements, header.exact_mask)


def _placement(name: str, tensor: Any) -> Placement:
    dtype = DTYPES[tensor.dtype]
    if len(tensor.shape) != len(tensor.strides):
        raise ValueError(f"tensor {name} needs a shape and strides of one length")
    if tensor.offset % dtype.itemsize:
        raise ValueError(f"tensor {name} starts inside an element, at byte {tensor.offset}")
    return Placement(dtype, tensor.shape, tensor.strides, tensor.buffer, tensor.offset)
