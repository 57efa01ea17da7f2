"""The table of instructions, and how they read and write their operands."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tools.ptx.errors import UnknownPtx
from tools.ptx.memory import Array
from tools.ptx.parser import Address, Operand, Register, Statement
from tools.ptx.warp import ALL_LANES, Effect, Instruction, Warp

# For patterns.
INTEGER, BITS, WORD = "([su](?:16|32|64))", "(b(?:16|32|64))", "([bsu](?:8|16|32|64)|f32)"
SHARED = r"shared(?:::cta)?"

Reader = Callable[[Warp], Array]
Writer = Callable[[Warp, Array], None]
# Takes the operands and the groups of its pattern.
Decoder = Callable[..., Effect]

_DECODERS: list[tuple[re.Pattern[str], Decoder]] = []


def instruction(pattern: str) -> Callable[[Decoder], Decoder]:
    """Enters the opcodes that match all of `pattern`, in which a dot stands for itself."""

    def enter(decoder: Decoder) -> Decoder:
        _DECODERS.append((re.compile(pattern.replace(".", r"\.")), decoder))
        return decoder

    return enter


@cache
def _decoder_of(opcode: str) -> tuple[Decoder, tuple[str, ...]]:
    for pattern, decoder in _DECODERS:
        if match := pattern.fullmatch(opcode):
            return decoder, match.groups()
    raise UnknownPtx("no such instruction")


def decode(statement: Statement) -> Instruction:
    opcode, effect, target = statement.opcode, None, None
    try:
        match opcode, statement.operands:
            case "bra" | "bra.uni", [int(label)]:
                target = label
            case "ret" | "exit", []:
                pass
            case _:
                decoder, groups = _decoder_of(opcode)
                effect = decoder(statement.operands, *groups)
    except (UnknownPtx, ValueError) as error:  # the latter is from unpacking other operands than expected
        raise UnknownPtx(f"the interpreter does not know `{statement.text}`: {error}") from None
    guard = register(statement.guard).name if statement.guard else None
    is_collective = ".sync" in opcode or opcode.startswith("bar.")
    return Instruction(statement.text, effect, target, guard, statement.negated, is_collective)


@cache
def dtype_of(type_name: str) -> np.dtype[Any]:
    kind = {"b": "u", "s": "i"}.get(type_name[0], type_name[0])
    return np.dtype(bool if type_name == "pred" else f"{kind}{int(type_name[1:]) // 8}")


def register(operand: Operand) -> Register:
    if not isinstance(operand, Register):
        raise UnknownPtx(f"{operand} is not a register")
    return operand


def vector(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


@cache
def _constant(bits: int, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.full(32, bits != 0)
    return np.full(32, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


def reader(operand: Operand, type_name: str) -> Reader:
    """Of a register that is wider than the type, it takes the low bits."""
    dtype = dtype_of(type_name)
    if isinstance(operand, int):
        constant = _constant(operand, dtype)
        return lambda _: constant
    name, step = register(operand).name, register(operand).bits // 8 // dtype.itemsize
    if step == 1:
        return lambda warp: warp.registers[name].view(dtype)
    return lambda warp: warp.registers[name].view(dtype)[::step].copy()


def writer(operand: Operand, type_name: str) -> Writer:
    """A register that is wider than the type gets the value extended, by its sign if the type has one."""
    if operand is None:
        return lambda warp, value: None
    name, size, dtype = register(operand).name, register(operand).bits // 8, dtype_of(type_name)
    stored = dtype if size == dtype.itemsize else np.dtype(f"u{size}")

    def write(warp: Warp, value: Array) -> None:
        value = np.ascontiguousarray(value, dtype)
        if stored is not dtype:
            value = value.astype(stored)
        if warp.lanes is not ALL_LANES:
            value = np.where(warp.lanes, value, warp.registers[name].view(stored))
        warp.registers[name] = value

    return write


def address_reader(operand: Operand) -> Reader:
    if not isinstance(operand, Address):
        raise UnknownPtx(f"{operand} is not an address")
    base, offset = operand.base, operand.offset
    if isinstance(base, Register) and base.bits == 32:
        narrow, wrapped = reader(base, "u32"), _constant(offset, dtype_of("u32"))
        return lambda warp: (narrow(warp) + wrapped).astype(np.int64)
    wide = reader(base, "s64")
    return lambda warp: wide(warp) + offset


def lane_by_lane(operands: list[Operand], function: Callable[..., Array], result: str, *types: str) -> Effect:
    """The first operand gets `function` of the others."""
    write = writer(operands[0], result)
    readers = [reader(operand, name) for operand, name in zip(operands[1:], types, strict=True)]
    return lambda warp: write(warp, function(*[read(warp) for read in readers]))
