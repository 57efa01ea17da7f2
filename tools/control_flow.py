"""A kernel's basic blocks, each named by its first address, and the jumps between them."""

from itertools import pairwise

import networkx

from tools.machine_code import Instruction

Block = list[Instruction]


def control_flow(instructions: list[Instruction]) -> tuple[networkx.DiGraph, dict[int, Block]]:
    """An edge weighs as many instructions as the block that it leaves."""

    def leaves(instruction: Instruction) -> bool:
        return instruction.jumps_to is not None or instruction.opcode in ("s_endpgm", "EXIT")

    starts = {instruction.jumps_to for instruction in instructions}
    starts |= {after.address for before, after in pairwise(instructions) if leaves(before)}
    blocks: dict[int, Block] = {}
    block: Block = []
    for instruction in instructions:
        if instruction.address in starts or not blocks:
            block = blocks[instruction.address] = []
        block.append(instruction)

    graph = networkx.DiGraph()
    graph.add_nodes_from(blocks)
    for (address, block), following in zip(blocks.items(), [*list(blocks)[1:], None], strict=True):
        last = block[-1]
        for successor in (last.jumps_to, following if last.conditional or not leaves(last) else None):
            if successor in blocks:
                graph.add_edge(address, successor, weight=len(block))
    return graph, blocks


def main_loop_of(graph: networkx.DiGraph, stops: set[int]) -> set[int]:
    """The innermost loop through all the blocks `stops`, or nothing."""
    for loop in networkx.strongly_connected_components(graph):
        if stops <= loop and graph.subgraph(loop).number_of_edges():
            # Without the way back to its head, only the loops inside it remain.
            heads = {block for block in loop if set(graph.predecessors(block)) - loop} or {min(loop)}
            inside = networkx.DiGraph(graph.subgraph(loop))
            inside.remove_edges_from(list(inside.in_edges(heads)))
            return main_loop_of(inside, stops) or loop
    return set()
