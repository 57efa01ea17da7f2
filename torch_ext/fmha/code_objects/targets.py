"""Target names, and which images can run on which targets."""

import re
from dataclasses import dataclass

_NVIDIA = re.compile(r"sm_([1-9][0-9]{1,2})([af]?)")
_AMD = re.compile(r"(gfx[0-9a-f]{3,4}|gfx[0-9]{1,2}(?:-[0-9])?-generic)((?::(?:sramecc|xnack)[+-]){0,2})")

_GENERIC_MEMBERS = {
    "gfx9-generic": "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c",
    "gfx9-4-generic": "gfx940 gfx941 gfx942 gfx950",
    "gfx10-1-generic": "gfx1010 gfx1011 gfx1012 gfx1013",
    "gfx10-3-generic": "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036",
    "gfx11-generic": "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153",
    "gfx12-generic": "gfx1200 gfx1201",
}
_COMPILED_BY_THE_DRIVER = ("ptx", "ltoir")


@dataclass(frozen=True)
class NvidiaTarget:
    number: int
    suffix: str  # "a": this GPU alone; "f": this one and later ones of its family

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def family(self) -> int:
        return 11 if self.number == 101 else self.number // 10  # CUDA 13 renamed sm_101 to sm_110


@dataclass(frozen=True)
class AmdTarget:
    processor: str
    features: frozenset[str]  # such as "xnack-"; a feature left out means either setting

    def __str__(self) -> str:
        return ":".join([self.processor, *sorted(self.features)])


def parse_target(name: str) -> NvidiaTarget | AmdTarget | None:
    """None if `name` is not an NVIDIA or AMD target."""
    if match := _NVIDIA.fullmatch(name):
        return NvidiaTarget(int(match[1]), match[2])
    if match := _AMD.fullmatch(name):
        return AmdTarget(match[1], frozenset(match[2].split(":")[1:]))
    return None


def serves(built_for: str, wanted: str, kind: str = "cubin") -> bool:
    """Whether an image of this kind, built for one target, runs on every GPU that `wanted` names."""
    image, device = parse_target(built_for), parse_target(wanted)
    if isinstance(image, AmdTarget) and isinstance(device, AmdTarget):
        processors = [image.processor, *_GENERIC_MEMBERS.get(image.processor, "").split()]
        return device.processor in processors and image.features <= device.features
    if isinstance(image, NvidiaTarget) and isinstance(device, NvidiaTarget):
        if image.suffix == "a":
            return image.number == device.number and device.suffix != "f"
        crosses_families = kind in _COMPILED_BY_THE_DRIVER and not image.suffix
        return image.number <= device.number and (crosses_families or image.family == device.family)
    return built_for == wanted


def disagree(label: str, own: str, kind: str) -> bool:
    """Whether an image is for another processor than its container's label, or for less than it promises.

    Spellings differ for harmless reasons: a family cubin is a plain one but for the label, and an image
    for either xnack setting may be filed under one of them.
    """
    promised, image = parse_target(label), parse_target(own)
    if isinstance(promised, NvidiaTarget) and isinstance(image, NvidiaTarget):
        # From the widest reach to the narrowest.
        reach = {"": 0, "f": int(kind in _COMPILED_BY_THE_DRIVER), "a": 2}
        return image.number != promised.number or reach[image.suffix] > reach[promised.suffix]
    # A name that we cannot parse may be an alias, so it is no evidence.
    return promised is not None and image is not None and not serves(own, label, kind)
