"""What each instruction costs. Time is in slots of four clocks, in which a wave issues one instruction."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from tools.amd_code.operands import mfma_passes
from tools.amd_code.waits import loads_into_lds
from tools.machine_code import Instruction

CLOCKS_PER_SLOT = 4
_LANES = 64
_TAKEN_BRANCH_SLOTS = 5
_NO_LIMIT = 999


class Kind(Enum):
    MFMA = auto()
    VECTOR = auto()
    SLOW_VECTOR = auto()  # transcendentals and lane swaps, which never issue in pairs
    PACKED = auto()  # two fp32 values an instruction; it waits for the matrix pipe
    LDS = auto()
    GLOBAL = auto()
    SCALAR = auto()
    SCALAR_LOAD = auto()
    WAIT = auto()
    BARRIER = auto()
    NOP = auto()
    PRIORITY = auto()


@dataclass(frozen=True)
class Operation:
    kind: Kind
    slots: int = 1  # for which it holds its issue port
    matrix_slots: int = 0
    bytes: int = 0  # that the whole wave moves
    into_lds: bool = False
    vmcnt: int = _NO_LIMIT  # how many accesses a wait leaves under way
    lgkmcnt: int = _NO_LIMIT
    priority: int = 0


def operation_of(instruction: Instruction, target: str, jumps: bool = False) -> Operation:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode.startswith("v_mfma"):
        return _mfma(opcode, target)
    if re.match(r"v_(exp|log|rcp|rsq|sqrt)_", opcode):
        return Operation(Kind.SLOW_VECTOR, 4 if target == "gfx942" else 2)
    if opcode.startswith("v_permlane"):
        return Operation(Kind.SLOW_VECTOR, 2)
    if re.match(r"v_pk_((mul|add|fma)_f32|mov)", opcode):
        return Operation(Kind.PACKED)
    if opcode.startswith("v_"):
        return Operation(Kind.VECTOR)
    if opcode.startswith("ds_"):
        return Operation(Kind.LDS, bytes=_bytes_moved(opcode))
    if opcode.startswith(("global_", "buffer_", "scratch_")):
        return Operation(Kind.GLOBAL, bytes=_bytes_moved(opcode), into_lds=loads_into_lds(instruction))
    if opcode.startswith(("s_load", "s_buffer_load")):
        return Operation(Kind.SCALAR_LOAD)
    if opcode == "s_waitcnt":
        return Operation(Kind.WAIT, vmcnt=_limit("vmcnt", operands), lgkmcnt=_limit("lgkmcnt", operands))
    if opcode == "s_barrier":
        return Operation(Kind.BARRIER)
    if opcode == "s_nop":
        return Operation(Kind.NOP, int(operands, 0) + 1)
    if opcode == "s_setprio":
        return Operation(Kind.PRIORITY, priority=int(operands, 0))
    return Operation(Kind.SCALAR, _TAKEN_BRANCH_SLOTS if jumps else 1)


def _mfma(opcode: str, target: str) -> Operation:
    slots = (4 if "scale" in opcode else 3) if "f8f6f4" in opcode else 1 if target == "gfx942" else 2
    return Operation(Kind.MFMA, slots, mfma_passes(opcode, target))


def _bytes_moved(opcode: str) -> int:
    if words := re.search(r"dword(?:x(\d))?", opcode):
        return _LANES * 4 * int(words[1] or 1)
    if bits := re.search(r"_[bu](\d+)", opcode):
        return _LANES * max(4, int(bits[1]) // 8) * (2 if re.search("read2|write2", opcode) else 1)
    return _LANES * 4


def _limit(counter: str, operands: str) -> int:
    found = re.search(rf"{counter}\((\d+)\)", operands)
    return int(found[1]) if found else _NO_LIMIT
