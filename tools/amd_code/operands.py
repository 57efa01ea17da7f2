"""What the text of an AMD instruction says: the registers that it writes and reads, and an MFMA's length."""

import re
from functools import cache

from tools.amd_code.waits import loads_into_lds
from tools.machine_code import Instruction

Registers = frozenset[str]

_WRITES_NO_REGISTER = re.compile(r"\w+_store|ds_write|s_(bit)?cmp")
_WRITES_TWO_OPERANDS = re.compile(r"v_\w+_co_|v_mad_[iu]64|v_div_scale|\w+_swap")
_READS_WHAT_IT_WRITES = re.compile(r"v_(pk_)?f?mac_|v_writelane|\w+_(swap|d16)|s_(add|mul)k")


def is_mfma(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("v_mfma")


@cache
def registers_in(text: str) -> Registers:
    ranges = re.findall(r"\b([vsa])\[?(\d+)(?::(\d+))?", text)
    names = (f"{file}{n}" for file, first, last in ranges for n in range(int(first), int(last or first) + 1))
    return frozenset([*names, *re.findall(r"vcc|exec|\bm0", text)])


def operand(instruction: Instruction, index: int) -> Registers:
    return registers_in(instruction.operands.split(",")[index])


@cache
def _result_count(opcode: str) -> int:
    return 0 if _WRITES_NO_REGISTER.match(opcode) else 2 if _WRITES_TWO_OPERANDS.match(opcode) else 1


def written(instruction: Instruction) -> Registers:
    count = 0 if loads_into_lds(instruction) else _result_count(instruction.opcode)
    named = registers_in(",".join(instruction.operands.split(",")[:count]))
    return named | {"exec"} if instruction.opcode.startswith("v_cmpx") else named


def read(instruction: Instruction) -> Registers:
    if loads_into_lds(instruction):
        return registers_in(instruction.operands) | {"m0"}
    first = 0 if _READS_WHAT_IT_WRITES.match(instruction.opcode) else _result_count(instruction.opcode)
    named = registers_in(",".join(instruction.operands.split(",")[first:]))
    return named | {"vcc"} if instruction.opcode.startswith("v_div_fmas") else named


def mfma_passes(opcode: str, target: str) -> int:
    """A pass holds the matrix pipe for four clocks. The `f8f6f4` shapes are taken to have FP8 operands."""
    [(rows, columns, depth)] = (map(int, shape) for shape in re.findall(r"(\d+)x(\d+)x(\d+)", opcode))
    # gfx950 doubles the rate of 16-bit operands in its own, deeper shapes alone.
    doubled = re.search("fp8|bf8|i8", opcode) or (target == "gfx950" and rows * depth != 256)
    per_clock = 1024 if "f8f6f4" in opcode else 512 if doubled else 256
    return max(2, rows * columns * depth // per_clock // 4)
