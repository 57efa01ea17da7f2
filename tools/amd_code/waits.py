"""Follows each memory access, on every path, until an `s_waitcnt` proves it complete.

The rules are those of "Data Dependency Resolution" in AMD's CDNA ISA manuals. A counter holds the accesses
that are under way, and `s_waitcnt counter(n)` waits until at most n are. Vector memory accesses, loads into
LDS among them, complete in order under `vmcnt`, and LDS accesses in order under `lgkmcnt`. So a wait
proves an access complete once n younger ones of its kind have been issued. Scalar loads and FLAT accesses
are counted too, but may overtake, and so prove nothing. `s_barrier` waits for no counter.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tools.control_flow import control_flow
from tools.machine_code import Instruction


@dataclass(frozen=True)
class Counter:
    name: str
    in_order: tuple[str, ...]  # how the opcodes begin
    highest: int


VECTOR_MEMORY = Counter("vmcnt", ("global_", "scratch_", "buffer_load", "buffer_store", "buffer_atomic"), 63)
LDS = Counter("lgkmcnt", ("ds_",), 15)


class Paths:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.graph, self.blocks = control_flow(instructions)
        self._places = {
            each.address: (start, index)
            for start, block in self.blocks.items()
            for index, each in enumerate(block)
        }

    def place_after(self, instruction: Instruction) -> tuple[int, int]:
        """The start of its block, and the index there of the instruction that follows it."""
        start, index = self._places[instruction.address]
        return start, index + 1

    def ends_of(self, access: Instruction, counter: Counter) -> Iterator[Instruction]:
        """For each path from `access`: the wait that completes it or, if that comes first, a barrier."""
        overtaken = access.opcode.startswith("flat_")
        waiting, seen = [(*self.place_after(access), 0)], set()
        while waiting:
            start, index, younger = state = waiting.pop()
            if state in seen:
                continue
            seen.add(state)
            for each in self.blocks[start][index:]:
                if is_barrier(each) or _allowed(each, counter) <= younger:
                    yield each
                    break
                if each.opcode.startswith(counter.in_order) and not overtaken:
                    younger = min(younger + 1, counter.highest)
            else:
                waiting += [(successor, 0, younger) for successor in self.graph.successors(start)]


def _allowed(instruction: Instruction, counter: Counter) -> float:
    """How many accesses may still be under way after `instruction`."""
    count = instruction.opcode == "s_waitcnt" and re.search(rf"{counter.name}\((\d+)\)", instruction.operands)
    # The highest value stands for "do not wait".
    return int(count[1]) if count and int(count[1]) < counter.highest else float("inf")


def is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode == "s_barrier"


def loads_into_lds(instruction: Instruction) -> bool:
    return "_load_lds_" in instruction.opcode or "lds" in instruction.operands.split()


def _counters_of_lds_access(instruction: Instruction) -> tuple[Counter, ...]:
    if instruction.opcode.startswith("flat_"):  # its address may lie in LDS
        return (LDS,)
    if loads_into_lds(instruction):
        return (VECTOR_MEMORY,)
    between_lanes = instruction.opcode.startswith(("ds_bpermute", "ds_permute", "ds_swizzle"))
    return (LDS,) if instruction.opcode.startswith("ds_") and not between_lanes else ()


def races(instructions: list[Instruction]) -> list[str]:
    """Each barrier of ours publishes all writes to LDS before it, and frees all that was read."""
    if jumps := [each for each in instructions if re.match(r"s_(setpc|swappc|call)", each.opcode)]:
        return [f"{jumps[0]} leads where this check cannot follow"]
    paths = Paths(instructions)
    found = (
        f"{access} reaches {end} without its {counter.name} wait"
        for access in instructions
        for counter in _counters_of_lds_access(access)
        for end in paths.ends_of(access, counter)
        if is_barrier(end)
    )
    return list(dict.fromkeys(found))
