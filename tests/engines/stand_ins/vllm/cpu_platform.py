"""A vLLM platform plugin in place of a GPU: vLLM's CPU platform, made to run from PyPI's wheel."""

import sys
from pathlib import Path
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


def activate():
    return f"{__name__}.Platform"


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Validates and honours the user's choice, as the GPU platforms do. CpuPlatform ignores it."""
        if selected_backend is None:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        objections = selected_backend.get_class().validate_configuration(
            device_capability=cls.get_device_capability(), **attn_selector_config._asdict()
        )
        if objections:
            raise ValueError(f"{selected_backend}: {objections}")
        return selected_backend.get_path()

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(Path(sys.prefix, "vllm_cpu_kernels.so"))  # from build_vllm_kernels.py

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """The runner that vLLM uses on Arm. That for x86 needs triton-cpu, which is not on PyPI."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
