"""Compiles those of vLLM's own CPU kernels that the tests' servers call, into vLLM's environment.

    python -m tests.engines.build_vllm_kernels vllm-0.36.0.tar.gz

PyPI's wheel has only GPU kernels, and vLLM's whole CPU build needs a newer g++ than Debian 12's and oneDNN
from git. The code is for AVX2, which AVX-512 hosts run too.
"""

import re
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from torch.utils import cpp_extension

LIBRARY = Path(sys.prefix, "vllm_cpu_kernels.so")
HEAD_SIZES = [64]  # SmolLM2's; each adds to the compile time
# The ops to bind, by source file.
OPS = {
    "activation": ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick"],
    "layernorm": ["rms_norm", "fused_add_rms_norm"],
    "pos_encoding": ["rotary_embedding"],
    "utils": ["init_cpu_memory_env"],
    "block_table": ["gather_block_table_cpu", "compute_slot_mapping_cpu"],
    "input_batch": [
        "prepare_prefill_inputs_cpu",
        "prepare_pos_seq_lens_cpu",
        "combine_sampled_and_draft_tokens_cpu",
        "post_update_cpu",
        "get_prompt_logprobs_token_ids_cpu",
    ],
    "sampling_kernels": ["greedy_argmax", "fused_gumbel_argmax", "gumbel_sample_cpu", "apply_logit_bias_cpu"],
    "topk_topp_exact": ["cpu_topk_topp_exact"],
    "cpu_isa": ["cpu_has_amx_fp8", "cpu_attn_has_isa"],
    "cpu_attn": ["get_scheduler_metadata", "cpu_attn_reshape_and_cache", "cpu_attention_with_kv_cache"],
}
FLAGS = [
    *("-O3", "-DNDEBUG"),  # as in vLLM's release build, since its attention is the peer of a benchmark
    *("-std=c++20", "-w", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mfma", "-mf16c"),
    *(
        "-DVLLM_CPU_EXTENSION",
        "-DVLLM_NUMA_DISABLED",
        "-DVLLM_STANDALONE_CPU_MRV2",
        "-DTORCH_EXTENSION_NAME=_C",
    ),
]


def write_attention_dispatch(folder: Path) -> None:
    generator = runpy.run_path(str(folder / "generate_cpu_attn_dispatch.py"))
    generator["HEAD_DIMS_32"][:] = HEAD_SIZES
    generator["HEAD_DIMS_16"].clear()
    generator["ISA_FOR_FP8"].clear()
    (folder / "cpu_attn_dispatch_generated.h").write_text(generator["generate_header_file"]())


def without_other_ops(bindings: str) -> str:
    wanted = {op for ops in OPS.values() for op in ops}
    statement = re.compile(r'\bops\.(?:def|impl)\(\s*"(\w+).*?\);\n', re.DOTALL)
    if missing := wanted - set(statement.findall(bindings)):
        raise SystemExit(f"vLLM binds no {', '.join(sorted(missing))}")
    return statement.sub(lambda found: found[0] if found[1] in wanted else "\n", bindings)


def main(sdist: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run(["tar", "-xf", sdist, "-C", temporary, "--wildcards", "*/csrc"], check=True)
        (csrc,) = Path(temporary).glob("*/csrc")
        folder = csrc / "cpu"
        write_attention_dispatch(folder)
        # One translation unit, since most of the time goes into torch's headers.
        source = folder / "all.cpp"
        includes = "".join(f'#include "{name}.cpp"\n' for name in OPS)
        source.write_text(includes + without_other_ops((folder / "torch_bindings.cpp").read_text()))
        headers = [csrc, sysconfig.get_path("include"), *cpp_extension.include_paths()]
        command = [cpp_extension.get_cxx_compiler(), *FLAGS, source, "-o", LIBRARY]
        command += [f"-I{path}" for path in headers] + [f"-L{path}" for path in cpp_extension.library_paths()]
        subprocess.run([*command, "-ltorch_cpu", "-lc10"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
