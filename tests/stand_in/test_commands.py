"""The installed GPU build in processes of its own, as a user starts them."""

import re

import torch

from tests.helpers import run_python

BUILT = torch.ops.fmha.built_targets()
ONE_CALL = """
import fmha
from fmha.testing import make_batch
batch = make_batch([3], [20], causal=True).to("cuda")
fmha.batch_prefill(*batch.args, **batch.options)
"""


def test_doctor_tests_each_gpu_and_names_those_without_a_kernel():
    doctor = run_python("-m", "fmha", "doctor")
    assert doctor.returncode == 1, doctor.stderr
    assert doctor.stdout.count("matches the reference") == 1 + 3  # the CPU and the covered GPUs
    assert len(re.findall("FAILED: .*no kernel for stand-in", doctor.stdout)) == torch.cuda.device_count() - 3
    assert re.search(
        r"launches +\w+_decode_d128_bf16, \w+_m64_d128_bf16, \w+_(wgmma|m256)_d128_bf16", doctor.stdout
    )
    assert re.search(r"kernel +the (mma.sync|gfx942) kernels.* on stand-in", doctor.stdout)


def test_a_call_on_the_gpu_is_captured_and_replayed_there(tmp_path, monkeypatch):
    monkeypatch.setenv("FMHA_STAND_IN_HOST_KERNELS", "1")
    with monkeypatch.context() as capturing:
        capturing.setenv("FMHA_CAPTURE", str(tmp_path))
        call = run_python("-c", ONE_CALL)
    assert call.returncode == 0, call.stderr
    [case] = tmp_path.iterdir()
    replay = run_python("-m", "fmha", "replay", "--device", "cuda", case)
    assert replay.returncode == 0, replay.stdout + replay.stderr


def test_the_stream_comes_from_the_library_of_the_builds_own_vendor(monkeypatch):
    monkeypatch.delenv("FMHA_STAND_IN_LIBTORCH_HIP", raising=False)
    call = run_python("-c", ONE_CALL)
    if BUILT.startswith("gfx"):
        assert f"this build is for {BUILT} and needs a torch with libtorch_hip.so" in call.stderr
    else:
        assert call.returncode == 0, call.stderr
