"""Follows a kernel's machine code once round its main loop, on a tile that needs no mask."""

import re
from collections import Counter
from itertools import pairwise

import networkx

from tools.machine_code import Instruction

Block = list[Instruction]

# Instructions that mark the blocks which stage a tile, for each kind of cache. FP8 is widened by
# shifting its three mantissa bits up by 20.
LINEAR = r"global_load_(lds_)?dwordx4|ds_write_b128|LDGSTS|LDG?\.E\.128|STS\.128"
FP8 = r"global_load_dwordx2|ds_write_b128|v_lshl\w* .*\b20\b"
VECTORIZED = r"global_load_dwordx4|ds_write_b16"

# The first pattern that matches gives an opcode's class.
_CLASSES = {
    "matrix": r"v_mfma|HMMA|HGMMA",
    "shared": r"ds_|LDS|STS",
    "global": r"global_|LDG|STG|LD\.",
    "scalar": r"s_|U[A-Z]|BRA|BAR|BSSY|BSYNC|NOP|WARP|DEPBAR|SYNCS|S2UR|LDC",
    "vector": r"",
}


def class_of(instruction: Instruction) -> str:
    return next(name for name, pattern in _CLASSES.items() if re.match(pattern, instruction.opcode))


def _count(block: Block, pattern: str) -> int:
    return sum(bool(re.match(pattern, f"{each.opcode} {each.operands}")) for each in block)


def _rescales_output(block: Block) -> bool:
    multiplies = _count(block, r"v_pk_mul_f32|v_mul_f32|FMUL|v_accvgpr")
    return multiplies >= 16 and multiplies > 0.7 * len(block)


def _control_flow(instructions: list[Instruction]) -> tuple[networkx.DiGraph, dict[int, Block]]:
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
    for (address, block), following in zip(blocks.items(), [*list(blocks)[1:], None], strict=True):
        last = block[-1]
        for successor in (last.jumps_to, following if last.conditional or not leaves(last) else None):
            if successor in blocks:
                graph.add_edge(address, successor, weight=len(block))
    return graph, blocks


def _cheapest_round(graph: networkx.DiGraph, start: int, stops: set[int]) -> list[int]:
    """From `start` through all `stops`, in the order that control reaches them, and back."""
    in_order = [stop for stop in networkx.dfs_postorder_nodes(graph, start) if stop in stops - {start}][::-1]
    path = [start]
    for stop in in_order:
        path += networkx.dijkstra_path(graph, path[-1], stop)[1:]
    distances, routes = networkx.single_source_dijkstra(graph, path[-1])
    return path + routes[min(graph.predecessors(start), key=distances.__getitem__)][1:]


def steady_state(
    instructions: list[Instruction], steps: int, staging_marks: str = LINEAR
) -> list[Instruction]:
    """One tile of `steps` steps: every product, the output's rescaling, and the marked blocks."""
    graph, blocks = _control_flow(instructions)
    products = {address for address, block in blocks.items() if _count(block, _CLASSES["matrix"])}
    loop = next(
        part for part in networkx.strongly_connected_components(graph) if len(part) > 1 and part & products
    )
    graph = graph.subgraph(loop)
    step = {address for address in loop if address in products or _rescales_output(blocks[address])}
    barriers = [address for address in loop if _count(blocks[address], r"s_barrier|BAR")]
    staging = {address for address in loop if _count(blocks[address], staging_marks)}

    path = _cheapest_round(graph, min(barriers or loop & products), step | staging)
    if steps > 1:
        first = next(address for address in path if address in step)
        at = path.index(first)
        path[at:at] = _cheapest_round(graph.subgraph(loop - set(barriers)), first, step) * (steps - 1)
    return [instruction for address in path for instruction in blocks[address]]


def by_class(instructions: list[Instruction]) -> Counter[str]:
    return Counter(map(class_of, instructions))


def early_waits(instructions: list[Instruction]) -> int:
    """AMD's waits for all loads between the start of the next tile's loads and this tile's last product."""
    barrier = next(i for i, each in enumerate(instructions) if each.opcode == "s_barrier")
    tile = instructions[barrier:] + instructions[:barrier]
    first_load = next(
        i for i, each in enumerate(tile) if re.match(r"global_load_(lds_)?dwordx[24]", each.opcode)
    )
    last_product = max(i for i, each in enumerate(tile) if class_of(each) == "matrix")
    return _count(tile[first_load:last_product], r"s_waitcnt.*vmcnt\(0\)")
