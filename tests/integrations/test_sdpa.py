"""fmha as torch's flash attention. Results and gradients are held to torch's own kernels."""

import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_map_only

from fmha.integrations import sdpa as hook
from fmha.testing import assert_close, make_batch
from tests.backends import needs_gpu
from tests.helpers import BF16, FP16, FP32, run_python

CPU_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu())])


@contextmanager
def fmha_is_on():
    """Gives a list that gets an entry for each call that is left to torch."""
    left, call_stock = [], hook._call_stock
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hook, "_call_stock", lambda *args, **kw: left.append(1) or call_stock(*args, **kw))
        attention.activate_flash_attention_impl("FMHA")
        try:
            yield left
        finally:
            attention.restore_flash_attention_impl()


LAYOUTS = {
    "heads first": lambda *shape: torch.randn(shape),
    "tokens first": lambda b, h, t, d: torch.randn(b, t, h, d).transpose(1, 2),
    "batch inside": lambda b, h, t, d: torch.randn(t, b, h, d).permute(1, 2, 0, 3),
    "fused": lambda b, h, t, d: torch.randn(b, t, 3, h, d)[:, :, 1].transpose(1, 2),
    "expanded": lambda b, h, t, d: torch.randn(1, h, t, d).expand(b, -1, -1, -1),
}


def inputs(batch=3, heads=4, kv_heads=2, rows=21, keys=37, size=16, layout="tokens first", kv_layout=None):
    q = LAYOUTS[layout](batch, heads, rows, size)
    return q, *(LAYOUTS[kv_layout or layout](batch, kv_heads, keys, size) for _ in range(2))


def with_gradients(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).sin().view(out.shape).to(out))


def assert_matches_stock(function, tensors, takes=True, **tolerances):
    expected = with_gradients(function, tensors)
    with fmha_is_on() as left:
        actual = with_gradients(function, tensors)
    assert len(left) == (not takes)
    torch.testing.assert_close(actual, expected, check_stride=True, **tolerances)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_layout", ["heads first", "tokens first", "expanded"])
@pytest.mark.parametrize(
    "shape",
    [{}, dict(rows=1), dict(batch=1), dict(heads=1, kv_heads=1), dict(kv_heads=1), dict(keys=1)],
    ids=str,
)
def test_any_layout(shape, layout, kv_layout):
    tensors = inputs(**shape, layout=layout, kv_layout=kv_layout)
    assert_matches_stock(
        lambda *qkv: sdpa(
            *qkv, is_causal="keys" not in shape and "rows" not in shape, scale=0.3, enable_gqa=True
        ),
        tensors,
    )
    expected = CPU_KERNEL(*tensors)
    with fmha_is_on():
        torch.testing.assert_close(CPU_KERNEL(*tensors), expected, check_stride=True)


@pytest.mark.parametrize("layout", ["heads first", "tokens first"])
@pytest.mark.parametrize(
    "shape", [(21, 37), (1, 37), (3, 1, 1, 37), (1, 4, 21, 37), (3, 4, 21, 37), (3, 4, 21, 1)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bool, FP32], ids=str)
def test_masks_and_rows_that_see_nothing(dtype, shape, layout):
    mask = torch.rand(shape) < 0.7
    mask[..., 5:6, :] = False
    if dtype != torch.bool:
        mask = torch.randn(shape).where(mask, -math.inf)
    assert_matches_stock(lambda *qkv: sdpa(*qkv, mask, enable_gqa=True), inputs(layout=layout))


@devices
@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 4e-2), (FP16, 5e-3)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_16_bits(device, is_causal, dtype, tolerance):
    tensors = [x.to(device, dtype) for x in inputs(batch=2, rows=70, keys=70, size=64)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attend = partial(sdpa, is_causal=is_causal, enable_gqa=True)
        assert_matches_stock(attend, tensors, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: inputs(size=12),
        lambda: inputs(size=520),
        lambda: [x.double() for x in inputs()],
        lambda: inputs(batch=1, heads=2, rows=200, keys=200, size=256),
    ],
    ids=["odd head size", "huge head size", "float64", "faster in torch"],
)
def test_the_rest_goes_to_torch(tensors):
    assert_matches_stock(lambda *qkv: sdpa(*qkv, enable_gqa=True), tensors(), takes=False, atol=0, rtol=0)


def test_torch_raises_for_a_bad_call():
    q, k, v = inputs()
    with fmha_is_on():
        with pytest.raises(RuntimeError, match="dropout"):
            CPU_KERNEL(q, k, v, 0.5)
        with pytest.raises(RuntimeError, match="same head size"):
            CPU_KERNEL(q, k, v[..., :8])
        k.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="key is larger than its storage"):
            CPU_KERNEL(q, k, v)


@pytest.mark.thorough
def test_import_changes_nothing_and_restoring_undoes_all():
    program = """
import torch
from torch.nn import attention
q, k, v = torch.randn(3, 1, 2, 40, 16)
attend = lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v)
stock = attend()
import fmha
for _ in range(2):
    assert torch.equal(attend(), stock) and attention.current_flash_attention_impl() is None
    attention.activate_flash_attention_impl("FMHA")
    attention.activate_flash_attention_impl("FMHA")
    assert not torch.equal(attend(), stock) and torch.allclose(attend(), stock, atol=1e-5)
    attention.restore_flash_attention_impl()
attention.activate_flash_attention_impl("FMHA")  # and the process ends so
"""
    done = run_python("-W", "error::UserWarning", "-c", program)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.thorough
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["heads first", "fused"])
def test_under_torch_compile(layout, compiler):
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    tensors = inputs(layout=layout)
    stock = with_gradients(attend, tensors)
    with fmha_is_on():
        ours, compiled = (
            with_gradients(f, tensors)
            for f in (attend, torch.compile(attend, fullgraph=True, backend=compiler))
        )
    assert torch.equal(compiled[0], ours[0])
    assert not torch.equal(compiled[0], stock[0])
    torch.testing.assert_close(compiled, stock)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_torchs_own_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    [info] = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    taken = 0
    for sample in info.sample_inputs("cpu", dtype):
        attend, tensors = partial(info, **sample.kwargs), (sample.input, *sample.args)
        wide = tree_map_only(torch.Tensor, torch.Tensor.double, (tensors, sample.kwargs))
        exact, stock = with_gradients(partial(info, **wide[1]), wide[0]), with_gradients(attend, tensors)
        with fmha_is_on() as left:
            ours = with_gradients(attend, tensors)
        for right, theirs, own in zip(exact, stock, ours, strict=True):
            # In torch's backward pass, the rounding of a large score cancels against that of its own `lse`.
            assert (own - right).norm() <= 2 * (theirs - right).norm() + 1e-5 * right.norm()
        # The bits cannot tell: with bf16 instructions, these small samples round exactly as in torch.
        taken += "FlashAttention" in ours[0].grad_fn.name() and not left
    assert taken


@devices
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 2)], ids=str)
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn(device, paged, window):
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    layout = (
        dict(page_size=16) if paged else dict(page_size=1, layout="flat", table="csr_tokens", shuffle=False)
    )
    options = dict(softmax_scale=0.2, window_left=window[0], window_right=window[1])
    batch = make_batch([9, 1, 30], [40, 17, 30], heads=4, dtype=BF16, **layout, **options).to(device)
    pages = dict(block_table=batch.page_table, seqused_k=batch.options["seqlens_k"]) if paged else {}
    args = (*batch.args[:4], batch.options.get("kv_indptr"), 30, 40)
    with fmha_is_on() as left:
        result = varlen_attn(*args, scale=0.2, window_size=window, return_aux=AuxRequest(lse=True), **pages)
    assert not left
    assert_close(result, *batch.args, **batch.options)


@pytest.mark.parametrize("layout", ["heads first", "tokens first"])
def test_the_dense_call_that_a_gpus_sdpa_makes(layout):
    """Its result must be what torch's backward pass and its compiler expect."""
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in inputs(rows=9, keys=9, layout=layout))
    forward, rest = torch.ops.aten._flash_attention_forward, (None, None, 9, 9, 0.0, True, False)
    with fmha_is_on():
        results = forward(q, k, v, *rest)
    out, lse = CPU_KERNEL(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    torch.testing.assert_close(results[:2], (out.transpose(1, 2), lse))
    layouts = [
        [(x.shape, x.stride(), x.dtype) for x in each]
        for each in (results, forward(*(x.to("meta") for x in (q, k, v)), *rest))
    ]
    assert layouts[0] == layouts[1]


def test_varlen_attn_out_and_what_is_refused_on_a_cpu():
    from torch.nn.attention.varlen import varlen_attn_out

    batch = make_batch([9, 1], [40, 17], dtype=BF16)
    out, pages = (
        torch.empty_like(batch.q),
        dict(block_table=batch.page_table, seqused_k=batch.options["seqlens_k"]),
    )
    with fmha_is_on():
        varlen_attn_out(out, *batch.args[:4], None, 9, 40, **pages)
        with pytest.raises(NotImplementedError, match="dropout_p"):
            torch.ops.aten._flash_attention_forward(*batch.args[:4], None, 9, 40, 0.1, False, False, **pages)
    assert_close(out, *batch.args, **batch.options)
