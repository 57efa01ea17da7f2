"""Finds pairs of instructions that are too close together, on any path.

For these pairs the hardware has no interlock: the second instruction runs with a stale value unless enough
wait states lie between them. `s_nop n` gives n + 1 wait states, and any other instruction one. Each rule
names the function of LLVM's lib/Target/AMDGPU/GCNHazardRecognizer.cpp that states it for gfx942 and gfx950.
LLVM knows the rules, but its search for the pairs misses some.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from tools.amd_code.operands import Registers, mfma_passes, operand, read, registers_in, written
from tools.amd_code.waits import Paths, loads_into_lds
from tools.machine_code import Instruction

# The registers through which an instruction takes part in a rule; none if it does not.
Role = Callable[[Instruction], Registers]

_VALU = r"v_(?!mfma)"
_VECTOR_MEMORY = r"(global|buffer|flat|scratch)_"
_VALU_OR_MEMORY = rf"{_VALU}|{_VECTOR_MEMORY}|ds_"
_TRANSCENDENTAL = r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
_DPP = r"v_\w+_dpp"
# These have further rules, which no kernel has needed: sparse, fp32 and fp64 MFMAs, dot products, hardware
# registers, messages and indexed registers.
_WITHOUT_RULES = re.compile(
    r"v_smfmac|v_mfma\w+_(x?f32|f64)$|v_dot|s_[sg]etreg|s_sendmsg|s_movrel|\w+_addtid"
)


def _role(opcodes: str, registers: Role) -> Role:
    """Only for the instructions whose opcode begins with a match of `opcodes`."""
    matches = re.compile(opcodes).match
    return lambda instruction: registers(instruction) if matches(instruction.opcode) else frozenset()


def _only(names: str, registers: Role) -> Role:
    matches = re.compile(names).match
    return lambda instruction: frozenset(filter(matches, registers(instruction)))


def _exec_mask(_: Instruction) -> Registers:
    return frozenset(["exec"])


def _used(instruction: Instruction) -> Registers:
    return registers_in(instruction.operands)


def _accumulator(mfma: Instruction) -> Registers:
    return operand(mfma, 3)


def _factors(mfma: Instruction) -> Registers:
    """A, B and their scales."""
    _, a, b, _, *scales = mfma.operands.split(",")
    return registers_in(",".join([a, b, *scales]))


def _partly_written(instruction: Instruction) -> Registers:
    """The result of an instruction that has to shift it into place within its register."""
    selectors = re.search(r"op_sel:\[([01,]+)\]", instruction.operands)
    packed = instruction.opcode.startswith(("v_pk_", "v_fma_mix"))  # their op_sel has no bit for the result
    upper = selectors and selectors[1].endswith("1") and not packed
    if re.match(r"v_cvt_(scalef32_)?(sr|pk)_[bf][fp]8_", instruction.opcode):
        upper = selectors and "1" in selectors[1].split(",")[2:]
    narrow = re.search("dst_sel:(?!DWORD)", instruction.operands)
    half = instruction.opcode.startswith(("v_fma_mixlo", "v_fma_mixhi"))
    return written(instruction) if upper or narrow or half else frozenset()


def _wide_store_data(store: Instruction) -> Registers:
    return operand(store, 0 if store.opcode.startswith("buffer_") else 1)


def _lds_base(instruction: Instruction) -> Registers:
    return frozenset(["m0"] if loads_into_lds(instruction) else [])


def _until_result(passes: int, target: str) -> int:
    return passes + 3 + (target == "gfx950" and passes != 2)


@dataclass(frozen=True)
class Rule:
    name: str
    source: str
    first: Role
    second: Role
    wait_states: int | Callable[[int, str], int]  # after an MFMA, from its passes and the target

    def needs(self, first: Instruction, target: str) -> int:
        if isinstance(self.wait_states, int):
            return self.wait_states
        return self.wait_states(mfma_passes(first.opcode, target), target)


_MFMA_RESULT = _role("v_mfma", written)
_VALU_VECTOR_RESULT = _role(_VALU, _only(r"[va]\d", written))
_VALU_SCALAR_RESULT = _role(_VALU, _only(r"s\d|vcc|exec|m0", written))

_OTHER_ACCUMULATOR = Rule(
    "an MFMA accumulates onto part of an MFMA's result, or onto that of another shape",
    "checkMAIHazards90A",
    _MFMA_RESULT,
    _role("v_mfma", _accumulator),
    lambda passes, target: passes + 1 + (target == "gfx950"),
)

RULES = (
    Rule(
        "an MFMA's result is read or overwritten",
        "checkMAIVALUHazards",
        _MFMA_RESULT,
        _role(_VALU_OR_MEMORY, _used),
        _until_result,
    ),
    Rule(
        "an MFMA multiplies an MFMA's result",
        "checkMAIHazards90A",
        _MFMA_RESULT,
        _role("v_mfma", _factors),
        _until_result,
    ),
    _OTHER_ACCUMULATOR,
    Rule(
        "an MFMA's accumulator input is overwritten",
        "checkMAIVALUHazards",
        _role("v_mfma", _accumulator),
        _role(_VALU_OR_MEMORY, written),
        lambda passes, _: passes - 1,
    ),
    Rule("an MFMA reads a VALU result", "checkMAIHazards90A", _VALU_VECTOR_RESULT, _role("v_mfma", read), 2),
    Rule(
        "an MFMA or a lane access follows a VALU write to EXEC",
        "checkMAIHazards90A, checkVALUHazards and checkPermlaneHazards",
        _VALU_SCALAR_RESULT,
        _role("v_(mfma|readlane|readfirstlane|writelane|permlane)", _exec_mask),
        4,
    ),
    Rule(
        "DPP follows a VALU write to EXEC", "checkDPPHazards", _VALU_SCALAR_RESULT, _role(_DPP, _exec_mask), 5
    ),
    Rule("DPP reads a VALU result", "checkDPPHazards", _VALU_VECTOR_RESULT, _role(_DPP, read), 2),
    Rule(
        "v_permlane reads a VALU result",
        "checkPermlaneHazards",
        _VALU_VECTOR_RESULT,
        _role("v_permlane", read),
        2,
    ),
    Rule(
        "v_readlane reads a VALU result",
        "checkVALUHazards",
        _VALU_VECTOR_RESULT,
        _role("v_read(first)?lane", read),
        1,
    ),
    Rule(
        "the VALU reads its own scalar result", "checkVALUHazards", _VALU_SCALAR_RESULT, _role("v_", read), 2
    ),
    Rule(
        "a lane is selected by the VALU's scalar result",
        "checkRWLaneHazards",
        _VALU_SCALAR_RESULT,
        _role("v_(read|write)lane", lambda instruction: operand(instruction, 2)),
        4,
    ),
    Rule(
        "v_div_fmas follows a VALU write to VCC",
        "checkDivFMasHazards",
        _VALU_SCALAR_RESULT,
        _role("v_div_fmas", _only("vcc", read)),
        4,
    ),
    Rule(
        "a memory access reads the VALU's scalar result",
        "checkVMEMHazards",
        _VALU_SCALAR_RESULT,
        _role(_VECTOR_MEMORY, lambda instruction: read(instruction) | {"exec"}),
        5,
    ),
    Rule(
        "a transcendental's result is read",
        "checkVALUHazards",
        _role(_TRANSCENDENTAL, written),
        _role(f"(?!{_TRANSCENDENTAL})v_", read),
        1,
    ),
    Rule(
        "a result in part of a register is used",
        "getDstSelForwardingOperand",
        _role(_VALU, _partly_written),
        _role("v_", _used),
        1,
    ),
    Rule(
        "the data of a store of over 8 bytes is overwritten",
        "createsVALUHazard",
        _role(rf"{_VECTOR_MEMORY}store_dwordx[34]", _wide_store_data),
        _role("v_", written),
        2,
    ),
    Rule("a load into LDS follows a write to M0", "checkReadM0Hazards", _role("s_", written), _lds_base, 1),
)


@cache
def _roles(opcode: str, operands: str) -> tuple[dict[int, Registers], dict[int, Registers]]:
    """By the index of each rule in which the instruction can be the first, and the second."""
    instruction = Instruction(0, opcode, operands)
    return (
        {index: found for index, rule in enumerate(RULES) if (found := rule.first(instruction))},
        {index: found for index, rule in enumerate(RULES) if (found := rule.second(instruction))},
    )


def _is_forwarded(paths: Paths, first: Instruction, second: Instruction, target: str) -> bool:
    """A chain of one kind of MFMA on one accumulator needs no wait state, unless it has two passes.

    Another MFMA of that kind may lie between the two and replace the whole accumulator. The chain then starts
    there, and `second` reads nothing of `first`.
    """
    start, end = paths.place_after(second)
    between = [each for each in paths.blocks[start][: end - 1] if each.address > first.address]
    writers = [first, *between] if paths.place_after(first)[0] == start else [first]
    chained = any(each.opcode == second.opcode and written(each) == _accumulator(second) for each in writers)
    return chained and first.opcode == second.opcode and mfma_passes(first.opcode, target) > 2


def _following(paths: Paths, first: Instruction, limit: int) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that some path reaches in under `limit` wait states, with the wait states between."""
    waiting, fewest = [(*paths.place_after(first), 0)], dict[int, int]()
    while waiting:
        start, index, between = waiting.pop()
        for each in paths.blocks[start][index : index + limit]:
            if between >= limit:
                break
            yield each, between
            between += int(each.operands, 0) % 16 + 1 if each.opcode == "s_nop" else 1
        for successor in paths.graph.successors(start):
            if between < fewest.get(successor, limit):
                fewest[successor] = between
                waiting.append((successor, 0, between))


def hazards(instructions: list[Instruction], target: str) -> list[str]:
    """The pair that lacks the most wait states comes first."""
    if unknown := [each for each in instructions if _WITHOUT_RULES.match(each.opcode)]:
        return [f"{unknown[0]} has rules that this check does not know"]
    target, paths, found = target.partition(":")[0], Paths(instructions), dict[str, int]()
    for first in instructions:
        opened = _roles(first.opcode, first.operands)[0]
        needed = {index: RULES[index].needs(first, target) for index in opened}
        for second, between in _following(paths, first, max(needed.values(), default=0)):
            closed = _roles(second.opcode, second.operands)[1]
            for index in opened.keys() & closed.keys():
                rule, needs = RULES[index], needed[index]
                if between >= needs or opened[index].isdisjoint(closed[index]):
                    continue
                if not (rule is _OTHER_ACCUMULATOR and _is_forwarded(paths, first, second, target)):
                    pair = f"{first} reaches {second} after {between} of {needs} wait states"
                    found[f"{rule.name} ({rule.source}): {pair}"] = needs - between
    return sorted(found, key=found.__getitem__, reverse=True)
