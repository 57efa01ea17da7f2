"""AMD's code objects, as LLVM's AMDGPU user guide describes them."""

from typing import Any

import msgpack

from fmha.code_objects.binary import FormatError, printable
from fmha.code_objects.elf import Elf
from fmha.code_objects.model import UNKNOWN_TARGET, CodeObject, Kernel

# In the order of their numbers in e_flags, from 0x20; "-" is unassigned.
_PROCESSOR_NAMES = """
    gfx600 gfx601 gfx700 gfx701 gfx702 gfx703 gfx704 - gfx801 gfx802 gfx803 gfx810 gfx900 gfx902 gfx904
    gfx906 gfx908 gfx909 gfx90c gfx1010 gfx1011 gfx1012 gfx1030 gfx1031 gfx1032 gfx1033 gfx602 gfx705
    gfx805 gfx1035 gfx1034 gfx90a gfx940 gfx1100 gfx1013 gfx1150 gfx1103 gfx1036 gfx1101 gfx1102 gfx1200
    gfx1250 gfx1151 gfx941 gfx942 - gfx1201 gfx950 - gfx9-generic gfx10-1-generic gfx10-3-generic
    gfx11-generic gfx1152 - - gfx1153 gfx12-generic gfx1251 - - - - gfx9-4-generic
"""
_PROCESSORS = {number: name for number, name in enumerate(_PROCESSOR_NAMES.split(), 0x20) if name != "-"}
_FEATURE_SHIFTS = {"sramecc": 10, "xnack": 8}
_FEATURE_SETTINGS = {2: "-", 3: "+"}  # 0 is unsupported and 1 is either
_ABI_OF_CODE_OBJECT_V4 = 2
_METADATA_NOTE = (b"AMDGPU", 32)

_KERNEL_FIELDS = {
    "registers": ".vgpr_count",
    "scalar_registers": ".sgpr_count",
    "shared_bytes": ".group_segment_fixed_size",
    "scratch_bytes": ".private_segment_fixed_size",
    "spills": ".vgpr_spill_count",
    "scalar_spills": ".sgpr_spill_count",
}


def read_hsaco(elf: Elf, image: bytes) -> CodeObject:
    # An object linked from several has one note for each.
    notes = [_metadata(data) for owner, kind, data in elf.notes() if (owner, kind) == _METADATA_NOTE]
    kernels = tuple(_kernel(fields) for note in notes for fields in note.get("amdhsa.kernels", []))
    warnings = () if notes else ("no metadata note of code object version 3 or later: kernels not read",)
    return CodeObject(_target(elf, notes), "hsaco", image, kernels, warnings=warnings)


def _target(elf: Elf, notes: list[dict[str, Any]]) -> str:
    # The loader goes by the flags. The note names processors that are newer than our table.
    target = _PROCESSORS.get(elf.flags & 0xFF)
    if target is None:
        triple_and_target = str(notes[0].get("amdhsa.target", "")) if notes else ""
        return printable(triple_and_target.partition("--")[2].encode()) or UNKNOWN_TARGET
    if elf.abi_version >= _ABI_OF_CODE_OBJECT_V4:
        for feature, shift in _FEATURE_SHIFTS.items():
            if setting := _FEATURE_SETTINGS.get(elf.flags >> shift & 3):
                target += f":{feature}{setting}"
    return target


def _metadata(data: memoryview) -> dict[str, Any]:
    try:
        note = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException) as error:
        raise FormatError(f"corrupt AMDGPU metadata ({type(error).__name__})") from None
    if not isinstance(note, dict) or not isinstance(note.get("amdhsa.kernels", []), list):
        raise FormatError("corrupt AMDGPU metadata: it has no list of kernels")
    return note


def _kernel(fields: Any) -> Kernel:
    if not isinstance(fields, dict) or not isinstance(fields.get(".name"), str):
        raise FormatError("corrupt AMDGPU metadata: a kernel has no name")
    figures = {ours: fields.get(theirs) for ours, theirs in _KERNEL_FIELDS.items()}
    if not all(figure is None or type(figure) is int for figure in figures.values()):
        raise FormatError("corrupt AMDGPU metadata: a kernel's resource count is not a number")
    return Kernel(printable(fields[".name"].encode()), **figures)
