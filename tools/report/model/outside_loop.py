"""Finds the path of a block with default options before its main loop, and after it."""

import heapq
import re
from collections.abc import Iterator

import networkx

from tools.amd_code.operands import written
from tools.control_flow import Block, control_flow
from tools.machine_code import Instruction
from tools.report.model.operations import Operation
from tools.report.model.typical_round import operations_of, typical_path

# The scalar registers that are known to be all zeros or all ones. LLVM turns nested branches into tests of
# such flags, so a path that ignored them would skip work that every call does.
Flags = frozenset[tuple[str, bool]]


def _flags_after(block: Block, before: Flags) -> dict[str, bool]:
    flags = dict(before)
    for instruction in block:
        result, *sources = instruction.operands.split(", ")
        value = None
        if instruction.opcode == "s_mov_b64":
            value = ({"0": False, "-1": True} | flags).get(sources[0])
        elif re.match("s_and(n2)?_b64", instruction.opcode) and sources[0] == "exec" and sources[1] in flags:
            value = flags[sources[1]] != ("n2" in instruction.opcode)
        changed = written(instruction)
        flags = {name: x for name, x in flags.items() if changed.isdisjoint(_registers(name))}
        if value is not None:
            flags[result] = value
    return flags


def _registers(name: str) -> frozenset[str]:
    return written(Instruction(0, "s_mov_b64", f"{name}, 0"))


def _successors(graph: networkx.DiGraph, block: Block, flags: dict[str, bool]) -> list[int]:
    """Some lane is taken to be active in every branch."""
    last, both = block[-1], list(graph.successors(block[0].address))
    test = re.fullmatch("s_cbranch_(vcc|exec)(n?)z", last.opcode)
    if not test or (value := (flags | {"exec": True}).get(test[1])) is None:
        return both
    return [start for start in both if (start == last.jumps_to) == (value == bool(test[2]))] or both


def _shortest_paths(graph: networkx.DiGraph, blocks: dict[int, Block], first: int) -> Iterator[list[int]]:
    """To each block, for each state of the flags that it can be reached in. The shortest come first."""
    queue: list[tuple[int, list[int], Flags]] = [(0, [first], frozenset())]
    seen: set[tuple[int, Flags]] = set()
    while queue:
        length, path, before = heapq.heappop(queue)
        if (path[-1], before) not in seen:
            seen.add((path[-1], before))
            yield path
            flags = _flags_after(block := blocks[path[-1]], before)
            for start in _successors(graph, block, flags):
                heapq.heappush(queue, (length + len(block), [*path, start], frozenset(flags.items())))


def outside_the_loop(instructions: list[Instruction], target: str) -> list[Operation]:
    """From the kernel's start to its main loop, and from there through the stores of its results."""
    graph, blocks = control_flow(instructions)
    loop = typical_path(graph, blocks)
    stores = {
        start: sum(each.opcode.startswith("global_store") for each in block)
        for start, block in blocks.items()
    }
    most = max(stores[start] for start in networkx.descendants(graph, loop[-1]))
    before = next(path for path in _shortest_paths(graph, blocks, min(blocks)) if path[-1] == loop[0])
    after = next(path for path in _shortest_paths(graph, blocks, loop[-1]) if stores[path[-1]] == most)
    return operations_of([blocks[start] for start in before[:-1] + after[1:]], instructions, target)
