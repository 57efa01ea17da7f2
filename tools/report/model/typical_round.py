"""Finds the path that a typical tile takes once round a kernel's main loop."""

import re
from itertools import pairwise
from typing import NamedTuple

import networkx

from tools.amd_code.operands import written
from tools.control_flow import Block, control_flow
from tools.machine_code import Instruction
from tools.report.main_loop import loop_through, usual_loop
from tools.report.model.operations import Operation, operation_of

_STAGING = r"s_barrier|ds_write_b128|(global|buffer)_load\w*dwordx[24]"
_SCORES_OF_A_LANE = 16  # in a step; a soft cap multiplies those, and a rescale at least twice as many


class _Worth(NamedTuple):
    """The best path has all the MFMAs, then all the staging, and then as little else as it can."""

    mfmas: int
    staging: int
    brevity: int


def _count(block: Block, pattern: str) -> int:
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in block)


def _worth(path: list[int], blocks: dict[int, Block]) -> _Worth:
    code = [instruction for start in path for instruction in blocks[start]]
    return _Worth(_count(code, "v_mfma"), _count(code, _STAGING), -len(code))


def _rounds(graph: networkx.DiGraph, blocks: dict[int, Block]) -> list[list[int]]:
    """For each jump back, the best path to it from where it lands."""
    order = list(networkx.dfs_postorder_nodes(graph, min(blocks)))[::-1]
    rank = {start: place for place, start in enumerate(order)}
    worth = {start: _worth([start], blocks) for start in order}
    mfmas = {start for start in order if worth[start].mfmas}
    # The accumulator flush has wide loads too, which would pass for staging.
    graph = graph.subgraph(set(order) - (loop_through(graph, mfmas) - usual_loop(graph, blocks, mfmas)))
    rounds = []
    for tail, head in graph.edges:
        if rank[head] > rank[tail]:
            continue
        best = {head: (worth[head], [head])}
        for start in filter(best.__contains__, order[rank[head] : rank[tail]]):
            so_far, path = best[start]
            for after in graph.successors(start):
                total = _Worth(*map(sum, zip(so_far, worth[after], strict=True)))
                if rank[after] > rank[start] and (after not in best or total > best[after][0]):
                    best[after] = total, [*path, after]
        if tail in best:
            rounds.append(best[tail][1])
    return rounds


def typical_path(graph: networkx.DiGraph, blocks: dict[int, Block]) -> list[int]:
    rounds = [
        path
        for path in _rounds(graph, blocks)
        if all(
            any(_count(blocks[start], each) for start in path) for each in ("v_mfma", r"(global|buffer)_load")
        )
    ]
    innermost = [
        path for path in rounds if not any(other[0] in path[1:] and path[0] not in other for other in rounds)
    ]

    def density(path: list[int]) -> tuple[float, int]:
        worth = _worth(path, blocks)
        return worth.mfmas / -worth.brevity, worth.mfmas

    return max(innermost, key=density, default=[])


def typical_round(instructions: list[Instruction], target: str) -> list[Operation]:
    """Of the innermost loops that load and multiply, the one that is densest in MFMAs; or nothing.

    The path passes by whatever it can: masks, the output's rescaling, and further trips of inner loops.
    """
    graph, blocks = control_flow(instructions)
    return operations_of([blocks[start] for start in typical_path(graph, blocks)], instructions, target)


def round_with_rescale(instructions: list[Instruction], target: str) -> list[Operation]:
    """The typical round, with the shortest detour by which one step rescales the output; or nothing."""
    graph, blocks = control_flow(instructions)
    path = typical_path(graph, blocks)
    results = {
        name for start in path for each in blocks[start] if "mfma" in each.opcode for name in written(each)
    }

    def products(start: int) -> int:
        code = (each for each in blocks[start] if re.match("v_(pk_)?mul_f32|v_accvgpr_write", each.opcode))
        return len(results & {name for each in code for name in written(each)})

    def detour(before: int, after: int) -> list[int]:
        aside = graph.subgraph(graph.nodes - set(path) | {before, after}).copy()
        aside.remove_edges_from(list(aside.out_edges(after)))
        between = networkx.descendants(aside, before) & networkx.ancestors(aside, after)
        if not between or products(rescale := max(between, key=products)) <= _SCORES_OF_A_LANE:
            return []
        there, back = (networkx.dijkstra_path(aside, *leg) for leg in ((before, rescale), (rescale, after)))
        return there[1:] + back[1:-1]

    # An accumulator flush multiplies them too, but by a much longer way.
    rounds = (
        path[: index + 1] + extra + path[index + 1 :]
        for index, edge in enumerate(pairwise(path + path[:1]))
        if (extra := detour(*edge))
    )
    every = (operations_of([blocks[start] for start in each], instructions, target) for each in rounds)
    return min(every, key=len, default=[])


def operations_of(path: list[Block], instructions: list[Instruction], target: str) -> list[Operation]:
    code = [instruction for block in path for instruction in block]
    following = {before.address: after for before, after in pairwise(instructions)}
    return [
        operation_of(instruction, target, jumps=following.get(instruction.address) is not after)
        for instruction, after in pairwise(code + code[:1])
    ]
