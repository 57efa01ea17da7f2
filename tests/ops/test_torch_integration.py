"""The ops as PyTorch sees them: schemas, fake tensors, torch.compile and torch.export."""

import inspect
from functools import partial

import pytest
import torch

import fmha
from fmha.testing import make_batch, make_selection, reference
from tests.backends import REAL_GPU, on
from tests.engine_pools import random_pool
from tests.helpers import BF16, E4M3, E5M2, INT8, MLA, ROOT, assert_same_bits, run_python
from tests.integrations.recording import Recording
from tests.ops import saved_program

real_devices = on("cpu", REAL_GPU)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def transposed_batch(device, **options):
    """pytorch 171568: a fake that copies q's strides differs from the real op."""
    batch = make_batch([2, 5], [9, 21], heads=3, poison=0, causal=True, **options)
    return batch.replace(q=batch.q.transpose(0, 1).contiguous().transpose(0, 1)).to(device)


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY]


@pytest.mark.parametrize("name", ["batch_prefill", "append_kv", "quantize_kv", "select_keys", "merge_states"])
def test_python_function_mirrors_the_schema(name):
    function, arguments = getattr(fmha, name), getattr(torch.ops.fmha, name).default._schema.arguments
    assert list(inspect.signature(function).parameters) == [a.name for a in arguments]
    assert keyword_defaults(function) == [(a.name, a.default_value) for a in arguments if a.kwarg_only]
    assert function.__doc__


def test_the_out_variant_takes_the_same_options():
    arguments = torch.ops.fmha.batch_prefill_out.default._schema.arguments
    options = [(a.name, a.default_value) for a in arguments if a.kwarg_only]
    assert options == keyword_defaults(fmha.batch_prefill)
    assert list(fmha.ops.Options.__annotations__) == [name for name, _ in options]


def test_options_have_the_types_of_the_schema():
    types = {"Optional[Tensor]": torch.Tensor | None, "Optional[float]": float | None}
    types |= {"SymInt": int | torch.Tensor, "int": int, "float": float, "bool": bool}
    text = str(torch.ops.fmha.batch_prefill.default._schema)
    arguments = torch.ops.fmha.batch_prefill.default._schema.arguments
    numbers = dict.fromkeys(["q_descale", "k_descale", "v_descale", "out_scale"], torch.Tensor | float | None)
    assert (
        fmha.ops.Options.__annotations__
        == {
            a.name: types["SymInt" if f"SymInt {a.name}=" in text else str(a.type)]
            for a in arguments
            if a.kwarg_only
        }
        | numbers
    )


def test_every_option_is_documented():
    page = (ROOT / "docs" / "operator.md").read_text()
    for name, default in keyword_defaults(fmha.batch_prefill):
        assert f" {name}: " in fmha.batch_prefill.__doc__
        assert f" {name}={default}" in page


def test_the_schema_only_grows_at_its_end():
    """Exported programs and other languages' callers are written against this text."""
    assert str(torch.ops.fmha.batch_prefill.default._schema).startswith(
        "fmha::batch_prefill(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cu_seqlens_q, "
        "Tensor page_table, *, Tensor? seqlens_k=None, Tensor? kv_indptr=None, "
        "Tensor? kv_last_page_lens=None, Tensor? q_offsets=None, SymInt max_seqlen_q=0, "
        "SymInt max_seqlen_k=0, float? softmax_scale=None, bool causal=False, int window_left=-1, "
        "int window_right=-1, int sink_tokens=0, Tensor? sink_logits=None, float logits_soft_cap=0., "
        "Tensor? alibi_slopes=None, Tensor? custom_mask=None, Tensor? mask_indptr=None, "
        "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, int num_splits=0, "
        "bool batch_invariant=False, bool fp8_matmul=False, int attention_chunk=0, Tensor? key_spans=None, "
        "Tensor? key_indices=None, int key_block_size=1, Tensor? attn_mask=None, "
        "Tensor? k_tail=None, Tensor? v_tail=None, Tensor? out_scale=None"
    )


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'window'"):
        fmha.batch_prefill(*make_batch([1], [1]).args, window=3)


def test_reference_has_the_signature_of_the_op():
    assert list(inspect.signature(reference).parameters) == list(
        inspect.signature(fmha.batch_prefill).parameters
    )
    assert keyword_defaults(reference) == keyword_defaults(fmha.batch_prefill)


def assert_opcheck_passes(name, args, options, **choices):
    report = torch.library.opcheck(getattr(torch.ops.fmha, name).default, args, options, **choices)
    assert set(report.values()) == {"SUCCESS"}


@real_devices
class TestOpcheck:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            dict(layout="vectorized", v_head_dim=32, table="csr"),
            dict(layout="flat", page_size=1, max_seqlen_q=5),
            dict(attention_chunk=4, key_spans=[(1, 6)] * 7, top_k=(3, 4), key_block_size=2),
            dict(kv_heads=1, head_dim=576, v_head_dim=512, v_inside_k=True),
            dict(attn_mask=torch.randn(1, 1, 99, 9).mT),
            dict(cache_dtype=INT8, group_size=16, tail_dim=16, v_tail_dim=32, out_scale=0.5),
        ],
        ids=["paged", "vectorized", "flat", "chosen keys", "MLA", "attn_mask", "block-scaled"],
    )
    def test_batch_prefill(self, backend, options):
        batch = transposed_batch(backend.device, **options)
        assert_opcheck_passes("batch_prefill", batch.args, batch.options)

    @pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
    def test_batch_prefill_in_fp8(self, backend, dtype):
        # The schema test compares inputs with allclose, which PyTorch lacks for FP8.
        batch = transposed_batch(backend.device, dtype=dtype)
        assert_opcheck_passes("batch_prefill", batch.args, batch.options, test_utils="test_faketensor")

    @pytest.mark.parametrize("name", ["nvfp4", "deepseek_v4"])
    def test_batch_prefill_over_a_pool_of_bytes(self, backend, name):
        batch = transposed_batch(backend.device, cache_format=name)
        assert_opcheck_passes("batch_prefill", batch.args, batch.options, test_utils="test_faketensor")

    @pytest.mark.parametrize("with_tail", [True, False])
    def test_quantize_kv(self, backend, with_tail):
        batch = transposed_batch(backend.device, cache_dtype=INT8, group_size=16, tail_dim=16 * with_tail)
        args = batch.q, batch.k_cache, batch.options["k_descale"], torch.arange(7, device=backend.device)
        options = dict(tail=batch.options.get("k_tail"), global_descale=torch.ones(3, device=backend.device))
        if not with_tail:
            options |= dict(v=-batch.q, v_cache=batch.v_cache, v_descale=batch.options["v_descale"])
        assert_opcheck_passes("quantize_kv", args, options)

    @pytest.mark.parametrize(
        "options", [{}, dict(table="csr", cache_dtype=INT8, group_size=32, key_counts=[4] * 7)], ids=str
    )
    def test_select_keys(self, backend, options):
        call = make_selection([2, 5], [9, 21], 6, heads=3, poison=0, **options).to(backend.device)
        assert_opcheck_passes("select_keys", call.args, call.options)

    @pytest.mark.parametrize("with_lse", [True, False])
    def test_batch_prefill_out(self, backend, with_lse):
        batch = transposed_batch(backend.device)
        lse = torch.zeros(3, 7, device=backend.device) if with_lse else None
        assert_opcheck_passes(
            "batch_prefill_out", (*batch.args, torch.zeros_like(batch.q), lse), batch.options
        )

    def test_append_kv(self, backend):
        batch = transposed_batch(backend.device)
        slots = torch.arange(7, device=backend.device)
        assert_opcheck_passes("append_kv", (batch.q, batch.q + 1, batch.k_cache, batch.v_cache, slots), {})

    def test_append_k_alone(self, backend):
        batch = transposed_batch(backend.device)
        slots = torch.arange(7, device=backend.device)
        assert_opcheck_passes("append_kv", (batch.q, None, batch.k_cache, None, slots), {})

    def test_merge_states(self, backend):
        outs = torch.randn(2, 3, 7, 64, device=backend.device).half().transpose(1, 2)
        assert_opcheck_passes("merge_states", (outs, torch.randn(2, 3, 7, device=backend.device)), {})


def test_meta_tensors_give_shapes():
    batch = make_batch([2, 5], [9, 21], heads=3, v_head_dim=32, dtype=E4M3, layout="vectorized").to("meta")
    out, lse = fmha.batch_prefill(*batch.args, **batch.options)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((7, 3, 32), torch.bfloat16, (3, 7), torch.float32)


def test_meta_tensors_serve_mla():
    batch = make_batch([2], [9], **MLA, top_k=3).to("meta")
    assert fmha.append_kv(batch.q[:, :1], None, batch.k_cache, None, batch.cu_seqlens_q) is None
    assert fmha.batch_prefill(*batch.args, **batch.options)[0].shape == (2, 16, 512)


def calls_of_every_op():
    descales = dict(q_descale="tensor", k_descale="head", v_descale="token")
    descales |= dict(tail_dim=16, v_tail_dim=16, out_scale=2.0)
    batch = make_batch([2], [9], heads=1, mask_density=0.5, sink_logits=torch.zeros(1), **descales)
    batch = batch.replace(key_spans=torch.zeros(2, 2).int(), key_indices=torch.zeros(2, 1).int())
    prefill = dict(zip(inspect.signature(reference).parameters, batch.args, strict=False)) | batch.options
    caches = {name: prefill[name] for name in ("k_cache", "v_cache", "k_descale", "v_descale")}
    rows, slots = batch.q[..., :48].clone(), torch.arange(2)
    quantized = dict(cache=batch.k_cache.to(INT8), descale=torch.ones(1, 16, 1, 3), tail=prefill["k_tail"])
    quantized |= {f"v_{name}": x.clone() for name, x in quantized.items()} | dict(v=batch.q.clone())
    quantized |= dict(global_descale=torch.ones(1), v_global_descale=torch.ones(1))
    paging = {
        name: prefill[name] for name in ("k_cache", "cu_seqlens_q", "page_table", "seqlens_k", "k_descale")
    }
    return {
        "batch_prefill": prefill,
        "validate": prefill,
        "batch_prefill_out": prefill | dict(out=torch.zeros_like(batch.q), lse=torch.zeros(1, 2)),
        "append_kv": dict(k=rows, v=rows, slots=slots, **caches),
        "quantize_kv": dict(x=batch.q, slots=slots, **quantized),
        "select_keys": dict(q=rows, weights=torch.ones(2, 1), key_counts=slots, **paging),
        "merge_states": dict(outs=batch.q[None], lses=torch.zeros(1, 1, 2)),
    }


def function_of(op):
    """What takes the tensors of `calls_of_every_op`."""
    return partial(fmha.select_keys, top_k=3) if op == "select_keys" else getattr(fmha, op)


@pytest.mark.parametrize("op", calls_of_every_op())
def test_a_meta_tensor_among_real_ones_is_a_device_error(op):
    call = calls_of_every_op()[op]
    for name, tensor in call.items():
        with pytest.raises(RuntimeError, match=rf"(?=.*\b{name}\b).* must be on the device of .*meta"):
            function_of(op)(**call | {name: tensor.to("meta")})


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_validate_is_not_compiled_away(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def check(*args, **options):
        fmha.validate(*args, **options)

    batch = make_batch([2], [9])
    check(*batch.args, **batch.options)
    batch.page_table[0, 0] = 1000
    with pytest.raises(RuntimeError, match="1000"):
        check(*batch.args, **batch.options)


def test_a_hint_given_as_a_tensor_is_not_read():
    def attend(*args, **options):
        options |= dict(max_seqlen_q=args[3].diff().max(), max_seqlen_k=options["seqlens_k"].max())
        out = torch.empty_like(args[0])
        fmha.validate(*args, **options)
        fmha.batch_prefill_out(*args, out, **options)
        return out, fmha.batch_prefill(*args, **options)[0]

    batch = make_batch([2, 5], [9, 21])
    with Recording():  # which fails on a read that would wait for a GPU
        expected = attend(*batch.args, **batch.options)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*batch.args, **batch.options), expected)


def test_validate_is_exported():
    class Checked(Attention):
        def forward(self, q, k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k):
            fmha.validate(q, k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k=seqlens_k)
            return q + 1

    batch = make_batch([2], [9])
    inputs = (*batch.args, batch.options["seqlens_k"])
    program = torch.export.export(Checked(), inputs)
    batch.page_table[0, 0] = 1000
    for form in (program, program.run_decompositions()):
        with pytest.raises(RuntimeError, match="1000"):
            form.module()(*inputs)


def layer(q, k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k, slots, max_seqlen_q):
    """Four ops, where the order of the write and the reads matters."""
    fmha.append_kv(q, -q, k_cache, v_cache, slots)
    args = q, k_cache, v_cache, cu_seqlens_q, page_table
    out, lse = fmha.batch_prefill(*args, seqlens_k=seqlens_k, causal=True, max_seqlen_q=max_seqlen_q)
    other_out, other_lse = torch.empty_like(out), torch.empty_like(lse)
    fmha.batch_prefill_out(*args, other_out, other_lse, seqlens_k=seqlens_k, window_left=3)
    return fmha.merge_states(torch.stack([out, other_out]), torch.stack([lse, other_lse]))


@real_devices
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_once_for_all_lengths(backend, compiler):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)

    def call(function, q_lens, kv_lens):
        batch = make_batch(q_lens, kv_lens, heads=3, poison=0).to(backend.device)
        q = batch.q.transpose(0, 1).contiguous().transpose(0, 1)
        slots = torch.arange(len(q), device=backend.device)
        result = function(q, *batch.args[1:], batch.options["seqlens_k"], slots, max(q_lens))
        return [*result, batch.k_cache, batch.v_cache]

    # The first call's sizes all differ, as the compiler would take equal ones to be one variable.
    call(compiled, [2, 5, 4, 8], [9, 21, 100, 8])
    for lengths in (([2, 5], [9, 21]), ([40, 1, 1], [70, 300, 1])):
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = call(compiled, *lengths)
        expected = call(layer, *lengths)
        assert_same_bits(actual, expected)
        assert [x.stride() for x in actual] == [x.stride() for x in expected]


class LatentLayer(torch.nn.Module):
    def forward(self, q, cache, cu_seqlens_q, page_table, seqlens_k, slots, key_spans, key_indices):
        fmha.append_kv(-q[:, :1], None, cache, None, slots)
        chosen = dict(attention_chunk=8, key_spans=key_spans, key_indices=key_indices, key_block_size=2)
        return fmha.batch_prefill(
            q, cache, cache[..., :512], cu_seqlens_q, page_table, seqlens_k=seqlens_k, **chosen
        )


def run_latent_layer(function, q_lens, kv_lens, top_k, device="cpu"):
    """Its results, and the cache that it wrote."""
    inputs = latent_inputs(q_lens, kv_lens, top_k, device)
    return [*function(*inputs), inputs[1]]


def latent_inputs(q_lens, kv_lens, top_k, device="cpu"):
    rows = sum(q_lens)
    batch = make_batch(q_lens, kv_lens, **MLA, key_spans=[(0, 99)] * rows, top_k=top_k, key_block_size=2).to(
        device
    )
    indices = (batch.options[name] for name in ("key_spans", "key_indices"))
    return (
        batch.q,
        batch.k_cache,
        *batch.args[3:],
        batch.options["seqlens_k"],
        torch.arange(rows, device=device),
        *indices,
    )


@real_devices
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_mla_with_chosen_keys_compiles_once_for_all_lengths(backend, compiler):
    compiled = torch.compile(LatentLayer(), fullgraph=True, dynamic=True, backend=compiler)
    run_latent_layer(compiled, [2, 5, 4, 8], [9, 21, 100, 8], 6, backend.device)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run_latent_layer(compiled, [2, 5], [9, 21], 9, backend.device)
    assert_same_bits(actual, run_latent_layer(LatentLayer(), [2, 5], [9, 21], 9, backend.device))


def test_mla_with_chosen_keys_is_exported(tmp_path):
    sizes = [2, 5], [9, 21], 9
    program = torch.export.export(LatentLayer(), latent_inputs(*sizes))
    for form in (program, program.run_decompositions()):
        torch.export.save(form, tmp_path / "program.pt2")
        loaded = torch.export.load(tmp_path / "program.pt2").module()
        assert_same_bits(run_latent_layer(loaded, *sizes), run_latent_layer(LatentLayer(), *sizes))


class SparseLayer(torch.nn.Module):
    """DeepSeek V3.2's step, in which each of two pools is written and read in several dtypes."""

    def forward(self, q, pool, indexer_pool, cu_seqlens_q, page_table, seqlens_k, slots):
        k, keys = (
            fmha.formats.get("fp8_ds_mla").views(pool),
            fmha.formats.get("indexer_fp8").views(indexer_pool),
        )
        fmha.quantize_kv(-q[:, :1], k.cache, k.descale, slots, tail=k.tail)
        fmha.quantize_kv(q[:, 1:2, :128], keys.cache, keys.descale, slots, global_descale=2.0)
        paging = cu_seqlens_q, page_table
        lists = fmha.select_keys(
            q[..., :128],
            keys.cache,
            q[..., 0].float(),
            *paging,
            5,
            seqlens_k=seqlens_k,
            k_descale=keys.descale,
        )
        options = fmha.formats.options(k, k.first(512))
        return lists, *fmha.batch_prefill(
            q, k.cache, k.cache, *paging, seqlens_k=seqlens_k, key_indices=lists, out_scale=0.5, **options
        )


def sparse_inputs(q_lens, kv_lens, device="cpu"):
    batch = make_batch(q_lens, kv_lens, heads=3, head_dim=576, v_head_dim=8, dtype=BF16)
    torch.manual_seed(0)
    pools = (random_pool(name, len(batch.k_cache), 16)[0] for name in ("fp8_ds_mla", "indexer_fp8"))
    inputs = batch.q, *pools, *batch.args[3:], batch.options["seqlens_k"], torch.arange(len(batch.q))
    return tuple(x.to(device, copy=True) for x in inputs)


def run_sparse_layer(function, *sizes):
    inputs = sparse_inputs(*sizes)
    return [*function(*inputs), *inputs[1:3]]


@real_devices
@pytest.mark.parametrize(
    "compiler",
    [pytest.param("aot_eager", marks=pytest.mark.thorough), pytest.param("inductor", marks=pytest.mark.slow)],
)
def test_a_sparse_layer_compiles_once_for_all_lengths(backend, compiler):
    compiled = torch.compile(SparseLayer(), fullgraph=True, dynamic=True, backend=compiler)
    run_sparse_layer(compiled, [2, 5, 4, 8], [9, 21, 100, 8], backend.device)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = run_sparse_layer(compiled, [2, 5], [9, 21], backend.device)
    assert_same_bits(actual, run_sparse_layer(SparseLayer(), [2, 5], [9, 21], backend.device))


@pytest.mark.thorough
def test_a_sparse_layer_is_exported(tmp_path):
    sizes = [2, 5], [9, 21]
    program = torch.export.export(SparseLayer(), sparse_inputs(*sizes))
    for form in (program, program.run_decompositions()):
        torch.export.save(form, tmp_path / "program.pt2")
        loaded = torch.export.load(tmp_path / "program.pt2").module()
        assert_same_bits(run_sparse_layer(loaded, *sizes), run_sparse_layer(SparseLayer(), *sizes))


class Attention(torch.nn.Module):
    def forward(self, q, k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k):
        return fmha.batch_prefill(
            q, k_cache, v_cache, cu_seqlens_q, page_table, seqlens_k=seqlens_k, causal=True
        )


@real_devices
@pytest.mark.thorough
def test_exported_program_runs_other_lengths_in_a_fresh_process(backend, tmp_path):
    def inputs(q_lens, kv_lens):
        batch = make_batch(q_lens, kv_lens, heads=3).to(backend.device)
        return *batch.args, batch.options["seqlens_k"]

    free = torch.export.Dim.DYNAMIC
    shapes = [{0: free}, {0: free}, {0: free}, {0: free}, {0: free, 1: free}, {0: free}]
    program = torch.export.export(Attention(), inputs([2, 5], [9, 70]), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "program.pt2")
    others = inputs([1, 30, 4], [100, 30, 17])
    torch.save(others, tmp_path / "inputs.pt")

    child = run_python(
        "-c",
        "import os, sys, torch, fmha; os.chdir(sys.argv[1])\n"
        "torch.set_num_threads(int(sys.argv[2]))\n"
        "module = torch.export.load('program.pt2').module()\n"
        "torch.save(module(*torch.load('inputs.pt')), 'result.pt')",
        tmp_path,
        torch.get_num_threads(),
    )
    assert child.returncode == 0, child.stderr
    assert_same_bits(torch.load(tmp_path / "result.pt"), Attention()(*others))


@pytest.mark.parametrize("name", ["exported-by-7352cf7", "exported-by-7352cf7-decomposed"])
def test_a_program_exported_before_the_schemas_grew_still_runs(name):
    old = torch.export.load(ROOT / "tests" / "cases" / f"{name}.pt2").module()
    results = []
    for module in (old, saved_program.AllFourOps()):
        inputs = saved_program.inputs()
        results.append([*module(*inputs), *inputs[1:3]])
    assert_same_bits(*results)
