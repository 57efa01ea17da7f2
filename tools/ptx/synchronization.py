"""Barriers, mbarriers, and the asynchronous copies that they wait for."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tools.ptx.decoding import SHARED, address_reader, instruction, reader, writer
from tools.ptx.errors import Fault, UnknownPtx
from tools.ptx.memory import Array, SharedMemory
from tools.ptx.movement import require_members
from tools.ptx.parser import Operand
from tools.ptx.warp import ALL_LANES, Condition, Effect, Warp

Operands = list[Operand]


def _always() -> bool:
    """Lets other warps run, without waiting for them."""
    return True


@dataclass
class _Copy:
    """One `cp.async` of a warp. A lane's part lands only when something has to wait for it."""

    shared: SharedMemory
    destinations: Array
    rows: Array
    groups: Array
    in_flight: Array

    def land(self, lanes: Array) -> None:
        landing = self.in_flight & lanes
        self.shared.finish_copy(self.destinations[landing], self.rows[landing])
        self.in_flight = self.in_flight & ~lanes


@instruction(f"cp.async.c[ag].{SHARED}.global")
def _start_copy(operands: Operands) -> Effect:
    """It reads as many bytes as the last operand says, and fills up with zeros."""
    destinations, sources = map(address_reader, operands[:2])
    sizes, source_sizes = reader(operands[2], "u32"), reader(operands[-1], "u32")

    def start(warp: Warp) -> None:
        size, block = warp.uniform(sizes(warp)), warp.block
        rows, reads = np.zeros((32, size), np.uint8), warp.lanes & (source_sizes(warp) != 0)
        if np.count_nonzero(source_sizes(warp)[reads] != size):
            raise UnknownPtx("the interpreter does not know a cp.async that reads only part of its bytes")
        rows[reads] = block.global_memory.read(sources(warp)[reads], size)
        block.shared.start_copy(destinations(warp)[warp.lanes], size)
        warp.copies.append(_Copy(block.shared, destinations(warp), rows, warp.copy_groups, warp.lanes))
        if block.eager:
            warp.copies.pop().land(ALL_LANES)

    return start


def _commit(warp: Warp) -> None:
    warp.copy_groups = warp.copy_groups + warp.lanes


def _wait_for_copies(warp: Warp, pending_groups: Array | int) -> None:
    for copy in warp.copies:
        copy.land(warp.lanes & (copy.groups < warp.copy_groups - pending_groups))
    warp.copies = [copy for copy in warp.copies if copy.in_flight.any()]


@instruction("cp.async.commit_group")
def _commit_group(_: Operands) -> Effect:
    return _commit


@instruction("cp.async.wait_group")
def _wait_group(operands: Operands) -> Effect:
    [pending_groups] = (reader(each, "s32") for each in operands)
    return lambda warp: _wait_for_copies(warp, pending_groups(warp))


@instruction("cp.async.wait_all")
def _wait_all(_: Operands) -> Effect:
    def wait(warp: Warp) -> None:
        _commit(warp)
        _wait_for_copies(warp, 0)

    return wait


@instruction(f"fence.proxy.async(?:.{SHARED})?")
def _fence_proxy(_: Operands) -> Effect:
    return lambda warp: warp.block.shared.fence_async_proxy()


@instruction("bar.warp.sync")
def _synchronize_warp(operands: Operands) -> Effect:
    [members] = (reader(each, "b32") for each in operands)
    return lambda warp: require_members(warp, members(warp))


@instruction("setmaxnreg.(?:inc|dec).sync.aligned.u32")
def _set_register_limit(_: Operands) -> Effect:
    """Registers are ptxas's business."""
    return lambda warp: None


@dataclass
class _Barrier:
    threads: int  # 0 for all that have not ended
    arrived: int = 0


@instruction("bar.(sync|arrive)")
def _barrier(operands: Operands, mode: str) -> Effect:
    names, counts = (reader(each, "u32") for each in [*operands, 0][:2])

    def arrive(warp: Warp) -> Condition:
        name, threads, block = warp.uniform(names(warp)), warp.uniform(counts(warp)), warp.block
        barrier: _Barrier = block.barriers.setdefault(name, _Barrier(threads))
        if name > 15 or threads % 32 or threads != barrier.threads:
            raise Fault(f"there is no barrier {name} of {threads} threads")
        barrier.arrived += 32

        def has_opened() -> bool:
            if block.barriers.get(name) is barrier and barrier.arrived >= (threads or block.running_threads):
                del block.barriers[name]
            return block.barriers.get(name) is not barrier

        return _always if has_opened() or mode == "arrive" else has_opened

    return arrive


@dataclass
class _Mbarrier:
    expected: int
    arrived: int = 0  # over all phases
    # The lanes that arrive once these copies of theirs have landed.
    after_copies: deque[tuple[Array, list[_Copy]]] = field(default_factory=deque)

    def has_completed(self, parity: int) -> bool:
        while (incomplete := self.arrived // self.expected % 2 == parity) and self.after_copies:
            lanes, copies = self.after_copies.popleft()
            for copy in copies:
                copy.land(lanes)
            self.arrived += int(lanes.sum())
        return not incomplete


def _mbarrier_at(warp: Warp, addresses: Array) -> _Mbarrier:
    if (address := warp.uniform(addresses)) not in warp.block.mbarriers:
        raise Fault("an mbarrier is used before it has been initialised")
    return warp.block.mbarriers[address]


@instruction(f"mbarrier.init.{SHARED}.b64")
def _initialise(operands: Operands) -> Effect:
    address, count = operands
    addresses, counts = address_reader(address), reader(count, "u32")

    def initialise(warp: Warp) -> None:
        place = warp.uniform(addresses(warp))
        warp.block.shared.read(np.array([place]), 8)  # for its bounds
        warp.block.mbarriers[place] = _Mbarrier(warp.uniform(counts(warp)))

    return initialise


@instruction(f"mbarrier.arrive.{SHARED}.b64")
def _arrive(operands: Operands) -> Effect:
    state, address = operands
    if state is not None:
        raise UnknownPtx("its state cannot be read")
    addresses = address_reader(address)

    def arrive(warp: Warp) -> Condition:
        _mbarrier_at(warp, addresses(warp)).arrived += int(warp.lanes.sum())
        return _always

    return arrive


@instruction(f"cp.async.mbarrier.arrive.noinc.{SHARED}.b64")
def _arrive_after_copies(operands: Operands) -> Effect:
    [addresses] = map(address_reader, operands)

    def arrive(warp: Warp) -> Condition:
        warp.copies = [copy for copy in warp.copies if copy.in_flight.any()]
        _mbarrier_at(warp, addresses(warp)).after_copies.append((warp.lanes, list(warp.copies)))
        return _always

    return arrive


@instruction(f"mbarrier.try_wait.parity.{SHARED}.b64")
def _wait_for_phase(operands: Operands) -> Effect:
    """The manual lets it block for a time. Here it blocks until it succeeds."""
    result, address, parity = operands
    write, addresses, parities = writer(result, "pred"), address_reader(address), reader(parity, "u32")

    def wait(warp: Warp) -> Condition:
        mbarrier, wanted = _mbarrier_at(warp, addresses(warp)), warp.uniform(parities(warp))
        write(warp, ALL_LANES)
        return lambda: mbarrier.has_completed(wanted)

    return wait
