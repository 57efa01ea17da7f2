"""Whole vLLM engines, started by the commands in docs/vllm.md."""

import shlex

import pytest
import torch

from tests.engines.server_checks import ServerChecks
from tests.engines.serving import CHUNK, run_script, serve
from tests.integrations.snippets import snippets

SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # torch.compile traces the model, but Inductor does not compile it
}
FLAGS = f"""
    --host 127.0.0.1 --enforce-eager --dtype float32 --block-size 32
    --max-num-batched-tokens {CHUNK} --max-num-seqs 8 --enable-prompt-tokens-details
""".split()


def documented_command():
    (command,) = snippets("vllm.md", "sh")
    return shlex.split(command)


@pytest.fixture(scope="module")
def ours():
    return serve("vllm", documented_command() + FLAGS, SETTINGS, port=8000)


@pytest.fixture(scope="module")
def own():
    *command, flag, _ = documented_command()
    assert flag == "--attention-backend"
    return serve("vllm", command + FLAGS, SETTINGS, port=8000)


class TestServer(ServerChecks):
    pass


def test_the_python_example(tmp_path):
    (source,) = snippets("vllm.md")
    output, calls = run_script("vllm", source, SETTINGS, tmp_path)
    assert "Paris" in output
    assert {call.dtype for call in calls} == {torch.bfloat16}
