"""Instructions and stall cycles in NVIDIA's prefill loops. docs/internals/nvidia.md defines them."""

from collections.abc import Iterator
from itertools import pairwise

import networkx

from tools.control_flow import Block, control_flow
from tools.machine_code import CompiledKernel, Instruction

_MMAS = ("HMMA", "HGMMA")
_LEAST_MASKED_SCORES = 32  # of a lane, each of which takes a comparison and a selection


def _count(instructions: Block, *opcodes: str) -> int:
    return sum(each.opcode.partition(".")[0] in opcodes for each in instructions)


def _stalls(instructions: Block) -> int:
    return sum(each.stall for each in instructions)


class Loops:
    """A usual tile takes no branch that it can avoid, so it is the shortest way round a loop."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self._graph, self._blocks = control_flow(instructions)
        # Hopper's first and last tiles have blocks of their own, each with only one of the two products.
        self._products = max(self._blocks, key=lambda address: _count(self._blocks[address], *_MMAS))

    def usual_tile(self) -> Block:
        return self._shortest([[self._products]])

    def masked_tile(self) -> Block:
        """At one edge of the window, as on a causal mask's diagonal."""
        masks = (
            address
            for address, block in self._blocks.items()
            if min(_count(block, "FSEL"), _count(block, "ISETP")) >= _LEAST_MASKED_SCORES
        )
        return self._shortest([[self._products, mask] for mask in masks])

    def producer_tile(self) -> Block:
        return self._shortest(
            [[address] for address, block in self._blocks.items() if _count(block, "LDGSTS")]
        )

    def _shortest(self, choices_of_stops: list[list[int]]) -> Block:
        return min(filter(None, map(self._round, choices_of_stops)), key=len)

    def _round(self, stops: list[int]) -> Block:
        """Empty if there is none."""
        # A copy of the first stop ends the round.
        graph, end = self._graph.copy(), -1
        graph.add_edges_from(
            (before, end, data) for before, _, data in self._graph.in_edges(stops[0], data=True)
        )
        try:
            legs = [networkx.dijkstra_path(graph, *leg)[:-1] for leg in pairwise([*stops, end])]
        except (networkx.NetworkXNoPath, networkx.NodeNotFound):
            return []
        return [instruction for leg in legs for address in leg for instruction in self._blocks[address]]


def covers(kernel: CompiledKernel) -> bool:
    config = kernel.config
    return config is not None and (config.family == "prefill_sm90" or config.speculates_softmax)


def rows_of(kernel: CompiledKernel) -> Iterator[tuple[str, dict[str, float]]]:
    if not (kernel.config and covers(kernel)):
        return
    loops, name = Loops(kernel.instructions), f"{kernel.target} {kernel.name}"
    tile = loops.usual_tile()
    row: dict[str, float] = {
        "instructions": len(tile),
        "stalls": _stalls(tile),
        "more if masked": len(loops.masked_tile()) - len(tile),
        "generic accesses": _count(kernel.instructions, "LD", "ST"),
    }
    if not kernel.config.uses_wgmma:
        yield name, row | {"stalls/HMMA": round(_stalls(tile) / _count(tile, "HMMA"), 2)}
        return
    yield f"{name}, consumer", row
    tile = loops.producer_tile()
    waits = _count(tile, "DEPBAR")
    yield f"{name}, producer", {"instructions": len(tile), "stalls": _stalls(tile), "waits for copies": waits}
