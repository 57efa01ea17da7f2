"""Finds the safeguards in the kernel source by their form, so that new ones are covered too."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tools.emulator import EmulatedDevice
from tools.emulator.build import HIP, build, product_kernels

# The rest is host code, arithmetic, or the folder that the emulator replaces.
_NOT_KERNEL_LOGIC = re.compile(r"isa/|host/|configs/|launch\.|tile_shape|basics|numeric|divisor")

_BALANCED = r"(?:[^(),;]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))+"
_ARGUMENTS = rf"{_BALANCED}(?:,{_BALANCED})*"

_LEAVES = r"\s*\{?\s*(?:return|continue)\b"
_COMPARES = r"(?=[^;{]*(?:[<>]=? |in_pool|is_bad_))"
_IN_BOUNDS = r"(?:in_pool|live_\.contains|\w*place\.has)"
_ORDERS = r"(?:wait_|fence_|arrive|wgmma_(?:fence|commit|wait))"
_CLAMPS = r"(?:smaller|larger|clamped)(?:<\w+>)?"

# (kind, pattern, what takes the place of its group 1)
_RULES = (
    ("barrier", r"(isa::barrier\(\));", "void()"),
    (
        "wait",
        rf"(isa::{_ORDERS}\w*(?:<\w+>)?\((?:{_ARGUMENTS})?\));",
        "void()",
    ),
    ("clamp", rf"\b({_CLAMPS}\((?P<kept>{_BALANCED}),{_ARGUMENTS}\))", r"(\g<kept>)"),
    ("bounds test", rf"\bif \({_COMPARES}({_BALANCED})\){_LEAVES}", "false"),
    ("bounds test", rf"\bif \((?![^;{{]*\){_LEAVES})([\w.]+ < {_BALANCED})\)", "true"),
    ("bounds test", rf"(?<!bool )\b({_IN_BOUNDS}\({_ARGUMENTS}\))", "true"),
    ("bounds test", r"const bool in_head = ([^;]+);", "true"),
    ("zero fill", r"[(,]\s*([^(),;?]+?) \? [^;?]+? : (?:zeros|filler|uint16_t\{0\})", "true"),
    ("zero fill", r"(is_usable\(\)) \?", "true"),
    ("zero fill", r"isa::copy_to_shared\(destination, source, (wanted)\)", "true"),
    ("zero fill", r"(old_bulk > 0) \?", "true"),
)

# Faults that have no form to find: (kind, file, text, what takes its place).
_PLANTED = (
    (
        "lost keys",  # one tile of a thousand
        "mainloops/lockstep.h",
        "!warp.seen_by_any.overlaps(key, Tile::kStepKeys)",
        "first_key == 20480 || !warp.seen_by_any.overlaps(key, Tile::kStepKeys)",
    ),
    (
        "lost keys",  # one split of a hundred
        "kernels/combine.h",
        "isa::exp2(part.max - exponent_origin(state.max))",
        "split == 50 ? 0.0f : isa::exp2(part.max - exponent_origin(state.max))",
    ),
    ("lost keys", "attention/long_sums.h", "isa::any(anchor_ != -kInfinity)", "false"),
    (
        "second read",
        "attention/schedule.h",
        "work.request = kept_request<Address>(schedule, low)",
        "kept_request<Address>(schedule, low), work.request = read_request<Address>(params, low)",
    ),
    (
        "second read",
        "core/append_kv.h",
        "slot{index / cache.page_size.value()",
        "slot{params.slots.at<Address>(row) / cache.page_size.value()",
    ),
)


@dataclass(frozen=True)
class Mutant:
    kind: str
    file: str  # within hip/
    line: int
    removed: str
    repeat: int  # how often the same text was removed earlier in the file
    mutated_text: str

    @property
    def name(self) -> str:
        """Stays the same when lines move."""
        return f"{self.file}: {self.removed}" + (f" #{self.repeat + 1}" if self.repeat else "")

    @property
    def target(self) -> str:
        """An emulated target that runs this file."""
        if re.search(r"sm_90a|ring|warp_specialized", self.file):
            return "sm_90a"
        if "long_sums" in self.file:
            return "gfx942"
        return next((target for target in ("gfx942", "gfx950") if target in self.file), "sm_80")


def find_mutants(hip: Path = HIP) -> list[Mutant]:
    files = [path.relative_to(hip).as_posix() for path in sorted(hip.rglob("*.h"))]
    found = [
        m
        for file in files
        if not _NOT_KERNEL_LOGIC.search(file)
        for m in _mutants_of(file, (hip / file).read_text())
    ]
    return found + [_planted(kind, file, (hip / file).read_text(), *edit) for kind, file, *edit in _PLANTED]


def _planted(kind: str, file: str, text: str, old: str, new: str) -> Mutant:
    if text.count(old) != 1:
        raise SystemExit(f"a mutant expects `{old}` once in {file}, not {text.count(old)} times")
    return Mutant(kind, file, text.count("\n", 0, text.index(old)) + 1, old, 0, text.replace(old, new))


def _mutants_of(file: str, text: str) -> Iterator[Mutant]:
    code = re.sub(
        r"//.*|^.*constexpr (?:int|uint32_t) k.*", lambda match: " " * len(match[0]), text, flags=re.MULTILINE
    )
    seen: Counter[str] = Counter()
    for kind, pattern, replacement in _RULES:
        # Looking ahead finds a clamp inside another.
        for match in re.finditer(f"(?={pattern})", code):
            start, end = match.span(1)
            # The same number of lines keeps the findings' line numbers right.
            new = match.expand(replacement).replace("\n", " ") + "\n" * match[1].count("\n")
            line, removed = code.count("\n", 0, start) + 1, " ".join(match[1].split())
            yield Mutant(kind, file, line, removed, seen[removed], text[:start] + new + text[end:])
            seen[removed] += 1


def emulate_one_instance(target: str, hip: Path, **settings: Any) -> EmulatedDevice:
    """Like `emulate`, for bf16 at head sizes up to 64 alone."""
    units = [replace(unit, flags=("-O1",)) for unit in product_kernels(target, hip, "d64_bf16")]
    return EmulatedDevice(build(target, units), target, **settings)
