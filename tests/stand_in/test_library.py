"""The installed GPU build under a real CUDA torch: its kernels, and each runtime call that it makes.

ci/stand-in gives these tests three GPUs that the build covers, and then those that it does not.
"""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile

import fmha
from fmha._core import library
from tests.backends import Backend
from tests.helpers import ROOT, assert_same_bits
from tests.kernels.every_kernel import SMALL_KERNEL_CHECKS, batch_for, check_kernel, target_of
from tests.ops.serving_step import Step, serving_batch
from tools import stand_in
from tools.registry import configs_for

BUILT = torch.ops.fmha.built_targets()
ROCM = BUILT.startswith("gfx")
NEVER_USED_BEFORE = "cuda:2"

# What the library says that it was doing, for each function that can fail.
QUERIES = (
    {"hipDeviceGetName": "query the GPU", "hipDeviceGetAttribute": "query the GPU"}
    if ROCM
    else {"cudaGetDeviceProperties": "query the GPU", "cudaFuncGetAttributes": "load the kernels"}
)
LAUNCH = "hipLaunchKernel" if ROCM else "cudaLaunchKernel"
EVERY_CALL = (
    {"hipStreamIsCapturing": "query the stream"}
    if ROCM
    else {"cudaStreamIsCapturing": "query the stream", "cudaFuncSetAttribute": "reserve shared memory"}
) | {LAUNCH: "launch a kernel"}


def assert_fails_cleanly(step, action):
    with pytest.raises(RuntimeError, match=f"fmha: could not {action}: .*(invalid argument|InvalidValue)"):
        step.run()
    assert stand_in.runtime().cudaPeekAtLastError() == 0  # or torch would blame its next op


def test_this_is_an_installed_package_under_a_cuda_torch():
    assert not Path(fmha.__file__).is_relative_to(ROOT)
    assert torch.version.cuda
    assert "libtorch_cuda.so" in Path("/proc/self/maps").read_text()
    assert not hasattr(ctypes.CDLL(None), "aoti_torch_get_current_cuda_stream")  # so no linker finds it


def test_every_kernel_is_launched_and_right(monkeypatch):
    before = stand_in.launch_counts()
    for device in (0, 1):
        with torch.cuda.device(device):
            for config in configs_for(target_of(device)):
                check_kernel(Backend.named("gpu"), config, monkeypatch)
            for check in SMALL_KERNEL_CHECKS.values():
                check(Backend.named("gpu"))
    assert len(before) >= 20
    assert [name for name, count in stand_in.launch_counts().items() if count == before[name]] == []


@pytest.mark.parametrize("index", [0, 5, -1])
def test_explain_names_the_symbols_that_are_launched(index):
    batch = batch_for(configs_for(target_of(0))[index]).to("cuda")
    before = stand_in.launch_counts()
    names = fmha.explain(*batch.args, **batch.options)
    assert stand_in.launch_counts() == before
    fmha.batch_prefill(*batch.args, **batch.options)
    launched = [symbol for symbol, count in stand_in.launch_counts().items() if count > before[symbol]]
    assert sorted(re.search(r"fmha::(\w+) ?>", symbol)[1] for symbol in launched) == sorted(names)


def test_these_tests_know_every_runtime_function_that_the_library_imports():
    with library.PATH.open("rb") as file:
        names = [symbol.name for symbol in ELFFile(file).get_section_by_name(".dynsym").iter_symbols()]
    imported = {name for name in names if re.match("(cu|cuda|hip)[A-Z]", name)}
    on_any_failure = {("hip" if ROCM else "cuda") + name for name in ("GetLastError", "GetErrorString")}
    assert imported == {*QUERIES, *EVERY_CALL, *on_any_failure}


def test_a_failed_query_raises_and_is_not_remembered():
    step = Step.of(serving_batch(), NEVER_USED_BEFORE)
    for function, action in QUERIES.items():
        stand_in.plan_failure(function, stand_in.INVALID_VALUE)
        assert_fails_cleanly(step, action)
    asleep = torch.cuda.current_stream(NEVER_USED_BEFORE).record_event()
    results = step.run()
    assert not asleep.query()  # not even a device's first call waits
    step.check(results)


@pytest.mark.parametrize("function", EVERY_CALL)
def test_a_failed_runtime_call_raises(function, monkeypatch):
    monkeypatch.setenv("FMHA_VALIDATE", "1")
    step = Step.of(serving_batch(head_dim=128))
    stand_in.plan_failure(function, stand_in.INVALID_VALUE)
    assert_fails_cleanly(step, EVERY_CALL[function])
    step.check(step.run())


def test_a_failed_launch_raises_whichever_it_is():
    """A launch whose status goes unread leaves the output unwritten, in silence (flashinfer 3125)."""
    step = Step.of(serving_batch())
    before = sum(stand_in.launch_counts().values())
    step.run()
    launches = sum(stand_in.launch_counts().values()) - before
    assert launches >= 4
    for successes in range(launches):
        stand_in.plan_failure(LAUNCH, stand_in.INVALID_VALUE, after=successes)
        assert_fails_cleanly(step, "launch a kernel")
    step.check(step.run())


@pytest.mark.parametrize("index", range(3, torch.cuda.device_count()), ids=torch.cuda.get_device_name)
def test_an_uncovered_gpu_is_refused_with_the_way_out(index):
    name = torch.cuda.get_device_name(index)
    way_out = "rebuild with: TORCH_CUDA_ARCH_LIST=8.9 pip install" if "L4" in name else "fmha needs gfx942"
    host = serving_batch()
    step = Step.of(host, f"cuda:{index}")
    cache, out = step.batch.k_cache.cpu(), step.batch.q.clone()
    calls = (
        step.run,
        lambda: fmha.batch_prefill(*step.batch.args, **step.batch.options),
        lambda: fmha.batch_prefill_out(*step.batch.args, out, None, **step.batch.options),
        lambda: fmha.merge_states(out[None], torch.empty(1, 4, 300, device=out.device)),
    )
    for call in calls:
        with pytest.raises(
            RuntimeError, match=f"no kernel for {name}; this build holds {BUILT}. .*{way_out}"
        ):
            call()
    assert stand_in.runtime().cudaPeekAtLastError() == 0
    assert_same_bits([step.batch.k_cache.cpu(), out.cpu()], [cache, host.q])
