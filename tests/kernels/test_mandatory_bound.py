"""`max_page_table_idx` cannot be left out or swapped, and the reproducer fails without its clamp."""

import re
import shutil
import signal

import pytest

from fmha.testing import assert_close, make_batch
from tests.helpers import BF16, run_python
from tools import emulator
from tools.emulator.build import HIP, BuildError, run_compiler, target_flags
from tools.mutate.mutants import emulate_one_instance

CALLER = """#include "host/instance.h"
#include "kernels/{family}/mainloop.h"
using namespace fmha;
FMHA_DEFINE_KERNEL(kernel, f16, {config}); using Traits = KernelTraits<kernel>;
void call(AttentionArguments arguments, WorkItem work, SharedAddress smem, MaxPageTableIdx bound) {{
{calls}
}}
"""
ATTEND = "Traits::MainLoop<Traits>::attend(arguments, work, smem{})"
# The family, a config of it, and a call whose last argument is the bound.
CALLS = {
    "PagedKv": ("decode", "DecodeConfig<Sm80, 64>", "PagedKv<GlobalAddress>(arguments.params, 0, 5{})"),
    "prefill": ("prefill", "PrefillConfig<Sm80, 64>", ATTEND),
    "decode": ("decode", "DecodeConfig<Sm80, 64>", ATTEND),
    "prefill_cdna": ("prefill_cdna", "CdnaPrefillConfig<Gfx942, 64>", ATTEND),
    "mla_sparse": ("mla_sparse", "MlaDecodeConfig<Sm80>", ATTEND),
    "mla_cdna": ("mla_cdna", "CdnaMlaConfig<Gfx942>", ATTEND),
    "mla_sm90": ("mla_sm90", "Sm90MlaConfig<>", ATTEND),
    "prefill_sm90": (
        "prefill_sm90",
        "Sm90PrefillConfig<64>",
        "SharedStorage<Traits> storage(smem); Traits::MainLoop<Traits>::produce(arguments, work, storage{})",
    ),
}
KERNELS = "decode_d64_bf16"
CLAMP = "smaller(wanted, max_page_table_idx.value())"


@pytest.mark.parametrize(("family", "config", "call"), CALLS.values(), ids=CALLS)
@pytest.mark.thorough
def test_a_caller_without_the_bound_does_not_compile(family, config, call, tmp_path):
    last_arguments = (", bound", "", ", work.request.kv_len", ", {}")  # a line each, from line 6
    calls = "\n".join(f"  {{ {call.format(last)}; }}" for last in last_arguments)
    (tmp_path / "caller.cpp").write_text(CALLER.format(family=family, config=config, calls=calls))
    target = "gfx942" if "Gfx942" in config else "sm_90a"
    with pytest.raises(BuildError) as refusal:
        run_compiler([*target_flags(target), "-fsyntax-only", tmp_path / "caller.cpp"])
    places = re.findall(r"(\w+\.\w+:\d+):\d+: error", str(refusal.value))
    assert set(places) == {"caller.cpp:7", "caller.cpp:8", "caller.cpp:9"}


@pytest.fixture(scope="module")
def unclamped(tmp_path_factory):
    source = shutil.copytree(HIP, tmp_path_factory.mktemp("unclamped") / "hip")
    reader = source / "core" / "paged_kv.h"
    assert reader.read_text().count(CLAMP) == 1
    reader.write_text(reader.read_text().replace(CLAMP, "wanted"))
    return source


def small_batch(kv_lens):
    return make_batch([3] * len(kv_lens), kv_lens, heads=1, dtype=BF16, table="csr", causal=True)


GUARDED_RUN = """
import sys
from pathlib import Path
from tests.guard_page import guarded
from tests.kernels.test_mandatory_bound import KERNELS, emulate_one_instance, small_batch
batch = small_batch([122])
device = emulate_one_instance("gfx942", Path(sys.argv[1]), KERNELS, checks=False)
device(*batch.args[:4], guarded(batch.page_table), **batch.options)
"""


@pytest.mark.thorough
def test_without_the_clamp_the_guard_page_faults(unclamped):
    assert run_python("-c", GUARDED_RUN, HIP).returncode == 0
    assert run_python("-c", GUARDED_RUN, unclamped).returncode == -signal.SIGSEGV


@pytest.mark.thorough
def test_without_the_clamp_only_memcheck_sees_a_read_of_the_next_request(unclamped):
    batch = small_batch([122, 400])
    batch.cu_seqlens_q[2] = 3  # the second request has no rows, so every read stays inside the table
    unchecked = emulate_one_instance("gfx942", unclamped, KERNELS, checks=False)
    assert_close(unchecked(*batch.args, **batch.options), *batch.args, **batch.options)
    with pytest.raises(
        emulator.CheckError, match=r"page_table at byte \d+ is outside the entries of request 0"
    ):
        emulate_one_instance("gfx942", unclamped, KERNELS)(*batch.args, **batch.options)
