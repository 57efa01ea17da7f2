"""Runs the waves of one CU round a loop, a slot at a time."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from tools.report.model.operations import CLOCKS_PER_SLOT, Kind, Operation

SIMDS = 4
_ROUNDS = 7  # of which the first two fill the queues, and are not measured
_LDS_LATENCY, _SCALAR_LATENCY = 16, 12  # slots
_LDS_QUEUE = 16  # accesses of one wave
_LDS_BYTES_PER_SLOT = {"gfx942": 512, "gfx950": 1024}
_GLOBAL_BYTES_PER_SLOT = 256
_BARRIER_SLOTS = 4
_VECTOR_KINDS = (Kind.MFMA, Kind.VECTOR, Kind.SLOW_VECTOR, Kind.PACKED)
_PORTS = {Kind.LDS: "lds", Kind.GLOBAL: "global", Kind.SCALAR: "scalar", Kind.SCALAR_LOAD: "scalar"}


class Occupancy(NamedTuple):
    blocks: int
    waves: int  # of each block


class Throughput(NamedTuple):
    matrix_use: float
    bytes_per_clock: float


@dataclass
class _Wave:
    priority: int = 0
    next_operation: int = 0
    ready_at: int = 0
    at_barrier: bool = False
    # When each access that is under way will be complete, oldest first.
    global_accesses: deque[float] = field(default_factory=deque)
    lds_accesses: deque[float] = field(default_factory=deque)
    round_ends: list[int] = field(default_factory=list)


@dataclass
class _Simd:
    waves: list[_Wave]
    matrix_free_at: int = -9
    vector_free_at: int = 0
    # What it has issued in the present slot.
    ports_taken: set[str] = field(default_factory=set)
    plain_vectors: int = 0


class _ComputeUnit:
    def __init__(self, loop: list[Operation], target: str, occupancy: Occupancy, latency: int) -> None:
        self._loop, self._target, self._latency = loop, target, latency / CLOCKS_PER_SLOT
        self._blocks = [[_Wave() for _ in range(occupancy.waves)] for _ in range(occupancy.blocks)]
        self.waves = [wave for block in self._blocks for wave in block]
        self._simds = [_Simd(self.waves[index::SIMDS]) for index in range(SIMDS)]
        self._now, self._lds_free_at, self._global_free_at = 0, 0.0, 0.0

    def run_slot(self) -> None:
        for simd in self._simds:
            simd.ports_taken, simd.plain_vectors = set(), 0
            for wave in sorted(simd.waves, key=lambda wave: -wave.priority):  # then the oldest first
                if wave.ready_at <= self._now and not wave.at_barrier:
                    self._offer_slot(simd, wave)
        for block in self._blocks:
            if all(wave.at_barrier for wave in block):
                for wave in block:
                    wave.at_barrier, wave.ready_at = False, self._now + _BARRIER_SLOTS
        self._now += 1

    def _offer_slot(self, simd: _Simd, wave: _Wave) -> None:
        for accesses in (wave.global_accesses, wave.lds_accesses):
            while accesses and accesses[0] <= self._now:
                accesses.popleft()
        operation = self._loop[wave.next_operation]
        if self._can_issue(simd, wave, operation):
            self._issue(simd, wave, operation)
            wave.ready_at = self._now + (1 if operation.kind is Kind.MFMA else operation.slots)
            wave.next_operation = (wave.next_operation + 1) % len(self._loop)
            if wave.next_operation == 0:
                wave.round_ends.append(self._now)

    def _can_issue(self, simd: _Simd, wave: _Wave, operation: Operation) -> bool:
        kind, gfx950 = operation.kind, self._target == "gfx950"
        matrix_idle, vector_idle = simd.matrix_free_at <= self._now, simd.vector_free_at <= self._now
        if kind is Kind.MFMA:
            return vector_idle and matrix_idle
        if kind is Kind.PACKED:
            return vector_idle and simd.matrix_free_at + (3 if gfx950 else 0) <= self._now
        if kind in _VECTOR_KINDS:
            # While its matrix pipe idles, gfx950 issues plain instructions of two waves at once.
            return vector_idle or (gfx950 and kind is Kind.VECTOR and simd.plain_vectors == 1 and matrix_idle)
        if kind is Kind.WAIT:
            return (
                len(wave.global_accesses) <= operation.vmcnt and len(wave.lds_accesses) <= operation.lgkmcnt
            )
        if kind is Kind.LDS and len(wave.lds_accesses) >= _LDS_QUEUE:
            return False
        return _PORTS.get(kind) not in simd.ports_taken

    def _issue(self, simd: _Simd, wave: _Wave, operation: Operation) -> None:
        kind, now = operation.kind, self._now
        if kind in _VECTOR_KINDS:
            simd.vector_free_at = now + operation.slots
            simd.plain_vectors += kind is Kind.VECTOR
        if kind in _PORTS:
            simd.ports_taken.add(_PORTS[kind])
        if kind is Kind.LDS or operation.into_lds:
            self._lds_free_at = (
                max(self._lds_free_at, now) + operation.bytes / _LDS_BYTES_PER_SLOT[self._target]
            )

        if kind is Kind.MFMA:
            simd.matrix_free_at = now + operation.matrix_slots
        elif kind is Kind.LDS:
            wave.lds_accesses.append(self._lds_free_at + _LDS_LATENCY)
        elif kind is Kind.GLOBAL:
            self._global_free_at = max(self._global_free_at, now) + operation.bytes / _GLOBAL_BYTES_PER_SLOT
            wave.global_accesses.append(self._global_free_at + self._latency)
        elif kind is Kind.SCALAR_LOAD:
            wave.lds_accesses.append(max([now + _SCALAR_LATENCY, *wave.lds_accesses]))
        elif kind is Kind.BARRIER:
            wave.at_barrier = True
        elif kind is Kind.PRIORITY:
            wave.priority = operation.priority


def simulate(loop: list[Operation], target: str, occupancy: Occupancy, latency: int) -> Throughput:
    """`latency` is that of global memory, in clocks. Its bandwidth has no limit but the CU's own."""
    unit = _ComputeUnit(loop, target, occupancy, latency)
    while any(len(wave.round_ends) < _ROUNDS for wave in unit.waves):
        unit.run_slot()
    rounds_per_slot = sum(
        (len(wave.round_ends) - 2) / (wave.round_ends[-1] - wave.round_ends[1]) for wave in unit.waves
    )
    loaded = sum(operation.bytes for operation in loop if operation.kind is Kind.GLOBAL)
    return Throughput(
        rounds_per_slot * sum(operation.matrix_slots for operation in loop) / SIMDS,
        rounds_per_slot * loaded / CLOCKS_PER_SLOT,
    )


def clocks_of(path: list[Operation], target: str, occupancy: Occupancy, latency: int) -> int:
    """Until all waves, which start together, have issued `path` once."""
    end = [Operation(Kind.BARRIER), Operation(Kind.NOP)]
    unit = _ComputeUnit(path + end, target, occupancy, latency)
    while not all(wave.round_ends for wave in unit.waves):
        unit.run_slot()
    return max(wave.round_ends[0] for wave in unit.waves) * CLOCKS_PER_SLOT
