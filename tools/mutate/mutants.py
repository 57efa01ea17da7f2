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
_NOT_KERNEL_LOGIC = re.compile(
    r"isa/|host/|configs/|launch\.|config\.h|kernel_shape|schedule\.h|basics|numeric|divisor"
)

# What bf16 calls get: at head sizes up to 64, which some kernels round up, and from the split-D main loop.
SMALL_HEAD_KERNELS = "d64_bf16,vectorized_d128_bf16,fp8_matmul_d128_bf16,chunks_d128_bf16,generic_d128_bf16"
SPLIT_D_KERNELS = "generic_d128_bf16,d576_bf16"

# The emulated target for a mutant, by the first pattern that its name has. The others run on sm_80.
_TARGETS = {
    "sm_90a": r"prefill_sm90/|nvidia/wgmma|fp8_gemm|fp8_matmul/mma|proxy",
    "gfx950": r"prefill_cdna/|mfma_stream|gfx950|mask\.h: (larger|is_empty|ceil_div)",
    "gfx942": r"accumulator_flush|fp8_matmul/loader|arch/cdna/",
}

_BALANCED = r"(?:[^(),;]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))+"
_ARGUMENTS = rf"{_BALANCED}(?:,{_BALANCED})*"

_LEAVES = r"\s*\{?\s*(?:return|continue)\b"
_COMPARES = r"(?=[^;{]*(?:[<>]=? |in_pool|is_bad_))"
_IN_RANGE = r"(?:slot_in_pool|(?:kv_?|range_)\.live\.contains|\w*stored\.has)"
_IN_BOUNDS = rf"(?:{_IN_RANGE}\({_ARGUMENTS}\)|slot_?\.in_pool\(\))"
_ORDERS = r"(?:wait_|fence_|arrive|wgmma_(?:fence|commit|wait))"
_CLAMPS = r"(?:smaller|larger|clamped)(?:<\w+>)?"

# (kind, pattern, what takes the place of its group 1)
_RULES = (
    ("barrier", r"(isa::barrier\(\));", "void()"),
    (
        "wait",
        rf"(isa::{_ORDERS}\w*(?:<[\w:* ]+>)?\((?:{_ARGUMENTS})?\));",
        "void()",
    ),
    ("clamp", rf"\b({_CLAMPS}\((?P<kept>{_BALANCED}),{_ARGUMENTS}\))", r"(\g<kept>)"),
    ("bounds test", rf"\bif \({_COMPARES}({_BALANCED})\){_LEAVES}", "false"),
    ("bounds test", rf"\bif \((?![^;{{]*\){_LEAVES})([\w.]+ < {_BALANCED})\)", "true"),
    ("bounds test", rf"(?<!bool )\b({_IN_BOUNDS})", "true"),
    ("bounds test", r"const bool in_head = ([^;]+);", "true"),
    ("zero fill", r"[(,]\s*([^(),;?]+?) \? [^;?]+? : (?:(?:kv_\.)?zeros|filler|uint16_t\{0\})", "true"),
    ("zero fill", r"(is_readable\(\)) \?", "true"),
    ("zero fill", r"isa::copy_to_shared\(destination, source, (wanted)\)", "true"),
    ("zero fill", r"(old_weight > 0) \?", "true"),
)

# Faults that have no form to find: (kind, file, text, what takes its place).
_PLANTED = (
    (
        "lost keys",  # one tile of a thousand
        "kernels/prefill/mainloop.h",
        "!warp.seen_by_any.overlaps(key, Traits::kStepN)",
        "first_key == 20480 || !warp.seen_by_any.overlaps(key, Traits::kStepN)",
    ),
    (
        "lost keys",  # one split of a hundred
        "kernels/combine.h",
        "isa::exp2(partial.max - safe_row_max(sums.state.max))",
        "split == 50 ? 0.0f : isa::exp2(partial.max - safe_row_max(sums.state.max))",
    ),
    ("bounds test", "core/paged_kv.h", "uint64_t(page_) < uint64_t(cache_->pages)", "page_ >= 0"),
    ("bounds test", "core/paged_kv.h", "uint64_t(page_) < uint64_t(", "page_ < ("),
    ("bounds test", "core/paged_kv.h", "is_live & in_pool()", "in_pool()"),
    ("bounds test", "core/paged_kv.h", "is_live & !is_readable(is_live)", "false"),
    ("zero fill", "core/paged_kv.h", "is_readable ? address : filler", "address"),
    ("wait", "kernels/prefill_sm90/shared_storage.h", "claimed_++ % 2", "0"),
    ("wait", "kernels/prefill_sm90/mainloop.h", "storage.q.consumer_skip()", "void()"),
    ("wait", "kernels/prefill_sm90/mainloop.h", "ping_pong.finish()", "void()"),
    ("wait", "kernels/prefill_sm90/mainloop.h", "end == range.end && !writes", "!writes"),
    ("barrier", "kernels/prefill_sm90/epilogue.h", "barrier();  //", "//"),
    ("barrier", "kernels/prefill_sm90/epilogue.h", "  barrier();\n", "\n"),
    ("bounds test", "kernels/prefill_sm90/epilogue.h", " && tile_row < work.rows", ""),
    ("bounds test", "kernels/prefill_sm90/epilogue.h", " && warp.first_row + row < work.rows", ""),
    ("bounds test", "attention/mask.h", "keys - kStepN + 1", "keys"),
    ("bounds test", "attention/mask.h", "keys < kStepN || ", ""),
    ("bounds test", "attention/mask.h", " || score_mod.changes_scores()", ""),
    ("bounds test", "attention/mask.h", "is_empty ? 0 :", ""),
    ("bounds test", "attention/mask.h", "ceil_div(all.begin, kStepN)", "all.begin / kStepN"),
    ("bounds test", "attention/softmax.h", "moderate & (largest", "(largest"),
    ("bounds test", "attention/softmax.h", "(largest < Traits::kRescaleThreshold - 0x1p-8f)", "true"),
    ("bounds test", "attention/softmax.h", "FMHA_MATH(fabsf)(max) < 4096.0f", "max > -kInfinity"),
    ("bounds test", "attention/score_mod.h", "(scale_ > 0x1p-64f)", "true"),
    ("zero fill", "kernels/prefill_cdna/kv_rows.h", "(wanted ? 0 : kFinders)", "0"),
    ("zero fill", "kernels/prefill_cdna/kv_rows.h", "row.is_readable ? ~0u : 0", "~0u"),
    ("bounds test", "kernels/prefill_cdna/kv_rows.h", "(first < live.end)", "true"),
    ("bounds test", "kernels/prefill_cdna/kv_rows.h", "(last >= live.begin)", "true"),
    ("zero fill", "kernels/prefill_cdna/loader.h", "(first_key < range_.live.begin)", "false"),
    (
        "zero fill",
        "kernels/prefill_cdna/loader.h",
        "(first_key + Rows::kWarpKeys > range_.live.end)",
        "false",
    ),
    ("bounds test", "kernels/prefill_cdna/mainloop.h", "range.begin == range.end", "false"),
    ("lost keys", "kernels/prefill_cdna/mainloop.h", "only_load(tile + 1);", "switch_stages();"),
    ("bounds test", "kernels/decode/loader.h", "met_bad_page_ |= slot.is_fault(is_live)", "void()"),
    ("zero fill", "kernels/decode/loader.h", "row.or_else(kv_.zeros)", "row.address"),
    ("zero fill", "kernels/decode/loader.h", "kv_.live.overlaps(key - key % kElems, kElems)", "true"),
    ("zero fill", "kernels/decode/loader.h", "!kv_.live.covers(first_key, Traits::kStepN)", "false"),
    ("wait", "arch/nvidia/lane_loads.h", "isa::commit_copies()", "void()"),
    ("zero fill", "kernels/fp8_matmul/loader.h", "isa::any(readable_values_ != 0xFFFF)", "false"),
    ("zero fill", "kernels/fp8_matmul/loader.h", "slot_.is_readable(is_live_)", "true"),
    ("bounds test", "core/merge_states.h", "loads_whole && left >= kCount", "loads_whole"),
    ("bounds test", "core/merge_states.h", "params.outs.is_aligned(params.outs_part_stride)", "true"),
    ("bounds test", "core/append_kv.h", "source.is_aligned()", "true"),
    ("invariance", "attention/accumulator_flush.h", "idle = Traits::kTakesBatchInvariant", "idle = false"),
    (
        "invariance",
        "attention/accumulator_flush.h",
        "isa::reloaded(arguments_).params.batch_invariant",
        "false",
    ),
    ("lost keys", "attention/accumulator_flush.h", "isa::any(flushed_lse_ != -kInfinity)", "false"),
    ("bounds test", "core/spans_and_lists.h", "(index < lists_.entries * block_size_) & ", ""),
    ("bounds test", "core/spans_and_lists.h", " & (block < kv_len_)", ""),
    (
        "bounds test",
        "kernels/mla_sparse/gather.h",
        "block_keys_.is_visible(listed) ? listed : kNoKey",
        "listed",
    ),
    ("bounds test", "kernels/mla_sparse/gather.h", "met_bad_page_ |= slot.is_fault(is_live)", "void()"),
    ("zero fill", "kernels/mla_sparse/gather.h", "row_in(cache.k, is_readable)", "row_in(cache.k, true)"),
    ("zero fill", "kernels/mla_sparse/gather.h", "is_readable & !cache.v_inside_k", "!cache.v_inside_k"),
    ("wait", "kernels/mla_sparse/async_loader.h", "Copy::commit()", "void()"),
    (
        "second read",
        "attention/tile_scheduler.h",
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
    def is_split_d(self) -> bool:
        """Whether only the split-D main loop runs this code."""
        return bool(re.search(r"mla_sparse/|spans_and_lists|wait_for_copy_groups<1>", self.name))

    @property
    def target(self) -> str:
        return next((target for target, text in _TARGETS.items() if re.search(text, self.name)), "sm_80")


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
    # Comments and constants are blanked out, and keep their length and lines.
    code = re.sub(r"//.*|constexpr (?:int|uint32_t) k[^;]*", lambda found: re.sub(".", " ", found[0]), text)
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


def emulate_one_instance(
    target: str, hip: Path, patterns: str = SMALL_HEAD_KERNELS, **settings: Any
) -> EmulatedDevice:
    """Like `emulate`, with fewer kernels, which are quicker to compile."""
    units = [replace(unit, flags=("-O1",)) for unit in product_kernels(target, hip, patterns)]
    return EmulatedDevice(build(target, units), target, **settings)
