"""The GPUs that the stand-in can pretend to be."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    major: int
    minor: int
    multiprocessors: int
    shared_kib: int  # the most that a block can have
    emulated_as: str | None  # None if fmha has no kernel for it


GPUS = {
    "t4": Gpu("T4", 7, 5, 40, 64, None),
    "a100": Gpu("A100", 8, 0, 108, 163, "sm_80"),
    "l4": Gpu("L4", 8, 9, 58, 99, "sm_80"),
    "h100": Gpu("H100", 9, 0, 132, 227, "sm_90a"),
    "b200": Gpu("B200", 10, 0, 148, 227, "sm_80"),
    "thor": Gpu("Thor", 11, 0, 20, 227, "sm_80"),  # which has only the PTX
    "rtx5090": Gpu("RTX 5090", 12, 0, 170, 99, "sm_80"),
    "mi250": Gpu("MI250", 9, 0, 104, 64, None),
    "mi300x": Gpu("MI300X", 9, 4, 304, 64, "gfx942"),
    "mi355x": Gpu("MI355X", 9, 5, 256, 160, "gfx950"),
}
