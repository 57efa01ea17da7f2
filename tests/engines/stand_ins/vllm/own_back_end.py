"""A Llama whose second layer names its own back end, as DeepSeek V3.2's layers do on ROCm."""

from unittest import mock

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models import llama
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


def attention(*sizes, prefix, **options):
    if "layers.1." in prefix:
        options["attn_backend"] = CPUAttentionBackend
    return Attention(*sizes, prefix=prefix, **options)


class Llama(llama.LlamaForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        with mock.patch.object(llama, "Attention", attention):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
