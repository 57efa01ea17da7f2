import re

import torch

import fmha
from fmha.testing import assert_close
from fmha.testing.batch import move
from tests.helpers import ROOT

README = ROOT / "README.md"


def test_the_example_runs(monkeypatch):
    calls, op = [], fmha.batch_prefill
    monkeypatch.setattr(
        fmha, "batch_prefill", lambda *args, **options: calls.append((args, options)) or op(*args, **options)
    )
    variables = {}
    exec(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1], variables)
    [(args, options)] = calls
    assert variables["out"].is_cuda == torch.cuda.is_available()
    options = dict(zip(options, move(options.values(), "cpu"), strict=True))
    assert_close((variables["out"].cpu(), variables["lse"].cpu()), *move(args, "cpu"), **options)
    for name in "kv":
        stored = variables[f"{name}_cache"].cpu().flatten(0, 1)[variables["slots"]]
        assert torch.equal(stored, variables[name].cpu())
