"""SGLang's own resolution of its arguments, with our hooks. The models' folders hold no weights."""

import argparse
import shlex
from unittest import mock

import pytest
import transformers
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.model_hook import handle_model_specific_adjustments
from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from tests.engines import sglang_models, tiny_models
from tests.engines.serving import started
from tests.engines.sglang_servers import SETTINGS, command_for

CAUSAL_LMS = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


@pytest.fixture
def parse(tmp_path):
    def parse(config, flags):
        load_plugins()
        config.architectures = config.architectures or [CAUSAL_LMS[config.model_type]]
        config.save_pretrained(tmp_path)
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        words = ["--model-path", str(tmp_path), "--device", "cpu", *shlex.split(flags)]
        return ServerArgs.from_cli_args(parser.parse_args(words))

    with mock.patch.dict("os.environ"):  # which resolution writes to
        yield parse


@pytest.fixture
def resolve(parse):
    def resolve(config, flags="", backend="fmha"):
        args = parse(config, f"--attention-backend {backend} {flags}")
        args.resolve_once()
        return resolving_view(args)

    return resolve


@pytest.mark.parametrize("model", [sglang_models.gpt_oss, sglang_models.exaone4, tiny_models.gemma4])
def test_closed_lists_admit_us_and_nobody_else(resolve, model):
    assert attention_backends_of(resolve(model())) == ("fmha", "fmha")
    split = resolve(model(), "--decode-attention-backend fmha", backend="triton")
    assert attention_backends_of(split) == ("triton", "fmha")
    with pytest.raises(AssertionError, match="torch_native"):
        resolve(model(), backend="torch_native")


def test_llama_4s_list_which_only_a_gpu_has(parse):
    def adjust(backend):
        args = parse(tiny_models.llama4(), f"--device cuda --attention-backend {backend}")
        resolution_hooks.run_hook(handle_model_specific_adjustments, args)
        return resolving_view(args).attention_backend

    assert adjust("fmha") == "fmha"
    with pytest.raises(AssertionError, match="required for Llama4"):
        adjust("torch_native")


def test_chunked_prefill_is_off_only_with_images_that_see_each_other(resolve):
    gemma = transformers.Gemma3Config(architectures=["Gemma3ForConditionalGeneration"])
    assert resolve(gemma, "--enable-multimodal").chunked_prefill_size == -1
    assert resolve(gemma, "--enable-multimodal --chunked-prefill-size -1").chunked_prefill_size == -1
    with pytest.raises(NotImplementedError, match="--chunked-prefill-size with image tokens"):
        resolve(gemma, "--enable-multimodal --chunked-prefill-size 512")
    assert resolve(gemma).chunked_prefill_size > 0
    assert resolve(gemma, "--enable-multimodal", backend="torch_native").chunked_prefill_size > 0


def test_a_model_for_which_sglang_overrides_the_flag_is_refused(resolve):
    model = tiny_models.llama(architectures=["HrmTextForCausalLM"])
    with pytest.raises(NotImplementedError, match=r"HrmTextForCausalLM .* every layer's prefill to triton"):
        resolve(model)
    assert resolve(model, backend="torch_native").attention_backend == "triton"


EAGLE = "--speculative-algorithm EAGLE --speculative-draft-model-path {folder} --speculative-num-steps 2"
CHAIN = f"{EAGLE} --speculative-eagle-topk 1 --speculative-num-draft-tokens 3"
TREE = f"{EAGLE} --speculative-eagle-topk 2 --speculative-num-draft-tokens 4"


@pytest.mark.parametrize(
    ("config", "flags", "name"),
    [
        (tiny_models.llama(head_dim=640), "", "head size 640/640"),
        (tiny_models.llama(head_dim=36), "", "head size 36/36"),
        (tiny_models.llama(head_dim=72), "--kv-cache-dtype fp8_e5m2", "head size 72/72 with an FP8 cache"),
        (tiny_models.deepseek_v3(kv_lora_rank=1024), "", "head size 1088/1024"),
        (tiny_models.llama(attn_temperature_len=1024), "", "attn_temperature_len"),
        (tiny_models.llama(), "--dcp-size 2 --tp-size 2", "context_parallelism"),
        (tiny_models.llama(), f"{CHAIN} --speculative-draft-window-size 64", "speculative_draft_window_size"),
        (tiny_models.llama(), f"{CHAIN} --enable-multi-layer-eagle", "enable_multi_layer_eagle"),
        (
            tiny_models.llama(),
            f"{TREE} --page-size 16 --attention-backend triton --speculative-draft-attention-backend fmha",
            "speculative_eagle_topk > 1 with page_size > 1",
        ),
        (tiny_models.llama(), "--kv-cache-dtype mxfp8", "kv_cache_dtype mxfp8"),
        (tiny_models.llama(), "--kv-cache-dtype nvfp4", "kv_cache_dtype nvfp4"),
        (tiny_models.llama(), "--dtype float16 --kv-cache-dtype bf16", "bf16 cache with a torch.float16"),
        (transformers.DeepseekV4Config(), "", "DeepSeek V4"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.model_type,
)
def test_refusals_need_no_weights(resolve, tmp_path, config, flags, name):
    config.compress_ratios = [4] * config.num_hidden_layers  # DeepSeek V4's, as its checkpoints spell it
    with pytest.raises(NotImplementedError, match=f"fmha does not support .*{name}"):
        resolve(config, flags.format(folder=tmp_path))


def test_top_k_models_need_a_plain_cache_and_no_speculation(resolve, tmp_path):
    glm = transformers.GlmMoeDsaConfig(dtype="bfloat16")
    # SGLang chooses their cache by the GPU: bf16 for an H100, and FP8 for a B200.
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)) as capability:
        assert resolve(glm).attention_backend == "fmha"
        with pytest.raises(NotImplementedError, match="speculation with top-k"):
            resolve(glm, CHAIN.format(folder=tmp_path))
        with mock.patch("torch.version.hip", "7.0"), pytest.raises(NotImplementedError, match="ROCm"):
            resolve(glm)
        capability.return_value = 10, 0
        with pytest.raises(NotImplementedError, match="packed FP8 rows"):
            resolve(glm)
        assert resolve(glm, "--kv-cache-dtype bfloat16").attention_backend == "fmha"


def test_another_back_end_is_refused_nothing(resolve):
    assert (
        resolve(tiny_models.llama(head_dim=640), backend="torch_native").attention_backend == "torch_native"
    )


@pytest.mark.timeout(600)
def test_a_device_without_a_kernel_is_refused_before_the_weights_load(tmp_path):
    tiny_models.save(tiny_models.llama(), tmp_path)
    with started("sglang", command_for(tmp_path), SETTINGS | {"FMHA_CPU_ISA": "abacus"}) as process:
        assert process.popen.wait() != 0
        assert "abacus" in process.output()
        assert "Load weight begin" not in process.output()
