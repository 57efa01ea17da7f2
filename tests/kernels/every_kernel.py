"""A call for each kernel of the registry, and for the small ones. tests/stand_in counts their launches."""

import torch

from fmha.testing import make_batch
from tests.helpers import E4M3, FP16, assert_same_bits

_OPTIONS_OF_FEATURE = {
    "fp8": dict(cache_dtype=E4M3),
    "vectorized_cache": dict(layout="vectorized"),
    "slot_descales": dict(k_descale="page", v_descale="token"),
    "soft_cap": dict(logits_soft_cap=20.0),
    "alibi": dict(alibi_slopes=torch.tensor([0.01])),
    "custom_mask": dict(mask_density=0.7),
}


def batch_for(config):
    """With all of the kernel's features, its fewest rows and a few more, and splits to combine."""
    q_lens = [config.min_rows, min(config.min_rows + 21, config.max_rows)]
    shape = dict(heads=1, head_dim=config.head_size, v_head_dim=config.value_head_size)
    options = {key: x for feature in config.features for key, x in _OPTIONS_OF_FEATURE[feature].items()}
    dtype = getattr(torch, config.output_dtype)
    return make_batch(q_lens, [200, 300], dtype=dtype, causal=True, num_splits=2, **shape, **options)


def target_of(device):
    """Of a real GPU, as the registry knows it."""
    gpu = torch.cuda.get_device_properties(device)
    if torch.ops.fmha.built_targets().startswith("gfx"):
        return {4: "gfx942", 5: "gfx950"}[gpu.minor]
    return "sm_90a" if (gpu.major, gpu.minor) == (9, 0) else "sm_80"


def check_kernel(backend, config, monkeypatch):
    monkeypatch.setenv("FMHA_WGMMA", str(int(config.uses_wgmma)))
    batch = batch_for(config).to(backend.device)
    assert config.name in backend.ops.explain(*batch.args, **batch.options), "an earlier entry hides it"
    backend.check(batch_for(config))


def _append(backend):
    k, v = torch.randn(2, 3, 2, 64).half()
    caches = torch.zeros(2, 2, 4, 2, 64, dtype=FP16)
    expected, slots = caches.clone(), torch.tensor([5, 0, 7])
    expected.flatten(1, 2)[:, slots] = torch.stack([k, v])
    backend.append_kv(k, v, *caches, slots)
    assert_same_bits(caches, expected)


def _merge(backend):
    outs, lses = torch.randn(3, 5, 2, 64).half(), torch.randn(3, 2, 5)
    out, lse = (x.to(outs.device) for x in backend.merge_states(outs, lses))
    torch.testing.assert_close(out, (lses.softmax(0).mT[..., None] * outs).sum(0).half())
    torch.testing.assert_close(lse, lses.logsumexp(0))


SMALL_KERNEL_CHECKS = {"append_kv": _append, "merge_states": _merge}
