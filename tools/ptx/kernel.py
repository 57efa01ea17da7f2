"""A decoded kernel, and running a grid of it."""

import random
from collections.abc import Sequence

import numpy as np

from tools.ptx.decoding import decode
from tools.ptx.errors import Fault
from tools.ptx.memory import GlobalMemory, Parameters, SharedMemory
from tools.ptx.parser import Entry, parse
from tools.ptx.warp import Block, Condition, Warp

# What a register holds before it is written: true, or a NaN in every format.
_UNWRITTEN = {8: np.ones(32, bool), **{bits: ~np.zeros(32, f"u{bits // 8}") for bits in (16, 32, 64)}}


def load_kernels(text: str) -> list["Kernel"]:
    """Raises `UnknownPtx` for any instruction that it does not know, whether or not that would be reached."""
    return [Kernel(entry) for entry in parse(text)]


class Kernel:
    def __init__(self, entry: Entry) -> None:
        self.name, self._max_threads, self._parameters = entry.name, entry.max_threads, entry.parameters
        self._constants = entry.constants
        self._code = [decode(statement) for statement in entry.statements]
        self._registers = {register.name: _UNWRITTEN[register.bits] for register in entry.registers}

    def launch(
        self,
        arguments: Sequence[bytes],
        memory: GlobalMemory,
        *,
        blocks: int,
        threads: int,
        shared_bytes: int,
        seed: int = 0,
        eager: bool = False,
    ) -> None:
        """Runs the blocks one after another, in an order that `seed` decides, as it does that of the warps.

        With `eager`, copies land as early as they may, and not as late.
        """
        sizes = [place.stop - place.start for place in self._parameters]
        if list(map(len, arguments)) != sizes or threads % 32 or threads > self._max_threads:
            raise ValueError(
                f"{self.name} takes arguments of {sizes} bytes, and up to {self._max_threads} threads"
            )
        packed = bytearray(self._parameters[-1].stop)
        for place, argument in zip(self._parameters, arguments, strict=True):
            packed[place] = argument
        memory.set_constants(self._constants)
        parameters, chance = Parameters(memory.with_tags(bytes(packed))), random.Random(seed)
        with np.errstate(all="ignore"):
            for index in chance.sample(range(blocks), blocks):
                self._run(
                    Block(index, threads, parameters, memory, SharedMemory(shared_bytes), eager), chance
                )

    def _run(self, block: Block, chance: random.Random) -> None:
        """Some warps are far more likely to get a turn than others, so they run as far ahead as they may."""
        warps = [
            Warp(block, index, self._code, self._registers) for index in range(block.running_threads // 32)
        ]
        steps = {warp: warp.run() for warp in warps}
        urgency = {warp: chance.random() for warp in warps}
        waiting: dict[Warp, Condition] = {warp: lambda: True for warp in warps}
        while waiting:
            order = sorted(waiting, key=urgency.__getitem__)
            if not (warp := next((each for each in order if waiting[each]()), None)):
                raise Fault(f"deadlock; in {self.name}, {'; '.join(map(str, waiting))}")
            if chance.random() < 0.2:
                urgency[warp] = chance.random()
            try:
                waiting[warp] = next(steps[warp])
            except StopIteration:
                del waiting[warp]
            except Fault as fault:
                raise Fault(f"{fault}; in {self.name}, {warp}") from None
