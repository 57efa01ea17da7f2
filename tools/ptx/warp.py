"""The state of a warp and of its block, and how a warp follows branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tools.ptx.errors import Fault
from tools.ptx.memory import Array, GlobalMemory, Parameters, SharedMemory

LANES = np.arange(32, dtype=np.uint32)
ALL_LANES = np.ones(32, bool)  # a full mask is always this object, which makes the usual case quick

Condition = Callable[[], bool]
# What an instruction does. If it returns a condition, other warps run, and this one goes on once it holds.
Effect = Callable[["Warp"], Condition | None]


@dataclass(slots=True)
class Instruction:
    text: str
    effect: Effect | None  # None for a branch
    target: int | None  # of a branch; None for one that ends the thread
    guard: str | None
    negated: bool
    is_collective: bool  # whether it waits for all the lanes that have not ended


@dataclass
class Block:
    index: int
    running_threads: int
    parameters: Parameters
    global_memory: GlobalMemory
    shared: SharedMemory
    eager: bool  # whether copies land at once
    barriers: dict[int, Any] = field(default_factory=dict)  # by name, while they are closed
    mbarriers: dict[int, Any] = field(default_factory=dict)  # by address


def _mask(lanes: Array) -> Array | None:
    count = np.count_nonzero(lanes)
    return ALL_LANES if count == 32 else lanes if count else None


class Warp:
    def __init__(
        self, block: Block, index: int, code: Sequence[Instruction], registers: dict[str, Any]
    ) -> None:
        self.block, self.index, self._code = block, index, code
        # An array is never changed, only replaced.
        self.registers = registers | {"%tid.x": LANES + 32 * index, "%ctaid.x": LANES * 0 + block.index}
        self.lanes = ALL_LANES  # those that execute the current instruction
        self.pc = 0
        self.copies: list[Any] = []  # that have not landed
        self.copy_groups = np.zeros(32, int)  # how many each lane has committed
        self.wgmma_groups: list[list[Any]] = [[]]  # that are unfinished; the last is not committed
        self.has_wgmma_fence = False

    def __str__(self) -> str:
        return f"block {self.block.index}, warp {self.index}, at `{self._code[self.pc].text[:200]}`"

    def run(self) -> Iterator[Condition]:
        """Lanes that diverge go on separately, the hindmost first, until they meet at an instruction."""
        paths = {0: ALL_LANES}  # the lanes that stand at each instruction
        while paths:
            free = [pc for pc in paths if len(paths) == 1 or not self._code[pc].is_collective]
            if not free:
                raise Fault("the lanes of a warp wait at different collective instructions")
            self.pc = min(free)
            yield from self._follow(paths.pop(self.pc), paths)
        self.block.running_threads -= 32

    def _follow(self, active: Array, paths: dict[int, Array]) -> Iterator[Condition]:
        """Runs the lanes `active` until they end, or have to join `paths`."""

        def park(pc: int | None, lanes: Array) -> None:
            if pc is not None and (joined := _mask(paths[pc] | lanes if pc in paths else lanes)) is not None:
                paths[pc] = joined

        while True:
            instruction = self._code[self.pc]
            lanes: Array | None = active
            if instruction.guard:
                lanes = _mask(active & (self.registers[instruction.guard] != instruction.negated))
            if lanes is not None:
                if instruction.effect is None:
                    park(instruction.target, lanes)
                    return park(self.pc + 1, active & ~lanes)
                self.lanes = lanes
                if condition := instruction.effect(self):
                    yield condition
            self.pc += 1
            if paths and (self.pc in paths or self._code[self.pc].is_collective):
                return park(self.pc, active)

    def uniform(self, values: Array) -> int:
        """An operand on which the lanes must agree."""
        distinct = set(values[self.lanes].tolist())
        if len(distinct) > 1:
            raise Fault("the lanes disagree on an operand that must be the same in all")
        return distinct.pop()
