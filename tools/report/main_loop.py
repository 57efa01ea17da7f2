"""Follows a kernel's machine code once round its main loop, on a tile with no mask and no rescaling."""

import re
from collections import Counter

import networkx

from tools.control_flow import Block, control_flow
from tools.machine_code import Instruction

# Instructions that mark the blocks which stage a tile.
_STAGING = r"global_load_(lds_)?dwordx4|ds_write_b128|LDGSTS|LDG?\.E\.128|STS\.128"
_BARRIER = r"s_barrier|BAR"

# The first pattern that matches gives an opcode's class.
_CLASSES = {
    "matrix": r"v_mfma|[HQ]G?MMA",
    "shared": r"ds_|LDS|STS",
    "global": r"global_|LDG|STG|LD\.",
    "scalar": r"s_|U[A-Z]|BRA|BAR|BSSY|BSYNC|NOP|WARP|DEPBAR|SYNCS|S2UR|LDC",
    "vector": r"",
}


def class_of(instruction: Instruction) -> str:
    return next(name for name, pattern in _CLASSES.items() if re.match(pattern, instruction.opcode))


def count(block: Block, pattern: str) -> int:
    return sum(bool(re.match(pattern, f"{each.opcode} {each.operands}")) for each in block)


def cheapest_round(graph: networkx.DiGraph, start: int, stops: set[int]) -> list[int]:
    """From `start` through all `stops`, in the order that control reaches them, and back.

    Where stops lie on branches that exclude each other, it takes one branch and not a second round.
    """
    in_order = [stop for stop in networkx.dfs_postorder_nodes(graph, start) if stop in stops - {start}][::-1]
    path = [start]
    one_round = networkx.restricted_view(graph, [], graph.in_edges(start))
    for stop in in_order:
        if networkx.has_path(one_round, path[-1], stop):
            path += networkx.dijkstra_path(one_round, path[-1], stop)[1:]
    distances, routes = networkx.single_source_dijkstra(graph, path[-1])
    return path + routes[min(graph.predecessors(start), key=distances.__getitem__)][1:]


def loop_through(graph: networkx.DiGraph, products: set[int]) -> set[int]:
    """The largest, since a pipelined loop is followed by one for its last tile."""
    parts = networkx.strongly_connected_components(graph)
    return max((part for part in parts if len(part) > 1 and part & products), key=len, default=set())


def usual_loop(graph: networkx.DiGraph, blocks: dict[int, Block], products: set[int]) -> set[int]:
    """The main loop without its one branch that stores: a long row's sums are set aside only rarely."""
    loop = loop_through(graph, products)
    stores = [address for address in loop if count(blocks[address], r"global_store|STG?\.E")]
    if not stores:
        return loop
    dominators = networkx.immediate_dominators(graph, min(blocks))
    tree = networkx.DiGraph((parent, child) for child, parent in dominators.items() if parent != child)
    # The branch is the most that can go with a store while the products and barriers still lie on a loop.
    kept = {address for address in loop if address in products or count(blocks[address], _BARRIER)}
    for head in networkx.shortest_path(tree, min(blocks), min(stores)):
        rest = loop_through(graph.subgraph(loop - {head} - networkx.descendants(tree, head)), products)
        if kept <= rest:
            return rest
    return loop


def steady_state(instructions: list[Instruction], steps: int) -> list[Instruction]:
    """One tile of `steps` steps: every product and the marked blocks."""
    graph, blocks = control_flow(instructions)
    products = {address for address, block in blocks.items() if count(block, _CLASSES["matrix"])}
    loop = usual_loop(graph, blocks, products)
    graph = graph.subgraph(loop)
    step = loop & products
    barriers = [address for address in loop if count(blocks[address], _BARRIER)]
    staging = {address for address in loop if count(blocks[address], _STAGING)}

    path = cheapest_round(graph, min(barriers or loop & products), step | staging)
    if steps > 1 and loop_through(graph.subgraph(loop - set(barriers)), step):  # unless they are unrolled
        first = next(address for address in path if address in step)
        at = path.index(first)
        path[at:at] = cheapest_round(graph.subgraph(loop - set(barriers)), first, step) * (steps - 1)
    return [instruction for address in path for instruction in blocks[address]]


def by_class(instructions: list[Instruction]) -> Counter[str]:
    return Counter(map(class_of, instructions))
