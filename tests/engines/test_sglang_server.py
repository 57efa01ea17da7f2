"""Whole SGLang engines, started by the commands in docs/sglang.md."""

import shlex

import pytest

from tests.engines.server_checks import ServerChecks
from tests.engines.serving import CHUNK, serve
from tests.integrations.snippets import snippets

SETTINGS = {"SGLANG_USE_CPU_ENGINE": "1"}
FLAGS = f"""
    --device cpu --disable-overlap-schedule --grammar-backend none --max-total-tokens 4096
    --dtype float32 --chunked-prefill-size {CHUNK} --enable-mixed-chunk --enable-cache-report
""".split()


def documented_command():
    (command,) = snippets("sglang.md", "sh")
    return shlex.split(command)


@pytest.fixture(scope="module")
def ours():
    return serve("sglang", documented_command() + FLAGS, SETTINGS, port=30000)


@pytest.fixture(scope="module")
def own():
    *command, flag, _ = documented_command()
    return serve("sglang", [*command, flag, "torch_native", *FLAGS], SETTINGS, port=30000)


class TestServer(ServerChecks):
    pass
