"""The writing ops under torch.compile, given views, aliases and clones: as in eager mode, and in place."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fmha
from fmha.testing import make_batch
from tests.helpers import E4M3, FP16, assert_same_bits

pytestmark = pytest.mark.thorough

P, S, H, D = 7, 16, 3, 64
# Inductor has the faults. It needs a C++ compiler for all but the first test, which makes them slow.
compilers = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):  # and with it AOTAutograd's cache
        yield


def as_given(*tensors):
    return tensors


def fp8(pool):
    return pool.view(E4M3)


# The pool's shape and dtype, the views made outside the compiled function, and those made inside.
POOLS = {
    "unbound": ((2, P, S, H, D), FP16, as_given, torch.unbind),
    "two inputs": ((2, P, S, H, D), FP16, torch.unbind, as_given),
    "bytes": ((2, P, S, H, D), torch.uint8, as_given, lambda pool: (fp8(pool[0]), fp8(pool[1]))),
    "bytes, then unbound": ((2, P, S, H, D), torch.uint8, as_given, lambda pool: fp8(pool).unbind()),
    "bytes as fp16": ((2, P, S, H, 2 * D), torch.uint8, as_given, lambda pool: pool.view(FP16).unbind()),
    "two inputs of bytes": ((2, P, S, H, D), torch.uint8, torch.unbind, lambda k, v: (fp8(k), fp8(v))),
    "one layer": ((4, 2, P, S, H, D), FP16, as_given, lambda pool: (pool[2, 0], pool[2, 1])),
    "one layer as input": ((4, 2, P, S, H, D), FP16, lambda pool: [pool[2]], torch.unbind),
    "slices of a slice": ((4 * P, S, H, D), FP16, lambda pool: [pool[P:]], lambda x: (x[:P], x[P : 2 * P])),
    "fused pages": ((P, 2, S, H, D), FP16, as_given, lambda pool: pool.unbind(1)),
    "fused pages as two inputs": ((P, 2, S, H, D), FP16, lambda pool: pool.unbind(1), as_given),
    "fused channels": ((P, H, S, 2 * D), FP16, as_given, lambda pool: pool.transpose(1, 2).split(D, -1)),
    "detached": ((2, P, S, H, D), FP16, as_given, lambda pool: (pool[0].detach(), pool.data[1])),
    "latents": ((4, P, S, H, D), FP16, as_given, lambda pool: (pool[2], pool[2, ..., :32])),
    "latents in bytes": ((P, S, H, D), torch.uint8, as_given, lambda pool: (fp8(pool), fp8(pool)[..., :32])),
}
QUICK = [
    ("unbound", True),
    ("two inputs", False),
    ("bytes", False),
    ("slices of a slice", False),
    ("latents", True),
]


def check_step(name, dynamic):
    shape, dtype, outside, inside = POOLS[name]
    v_inside_k = name.startswith("latents")

    def step(q, k, v, slots, cu_seqlens_q, page_table, seqlens_k, out, *pool):
        caches = inside(*pool)
        if v_inside_k:
            fmha.append_kv(k, None, caches[0], None, slots)
        else:
            fmha.append_kv(k, v, *caches, slots)
        fmha.batch_prefill_out(q, *caches, cu_seqlens_q, page_table, out, seqlens_k=seqlens_k)

    def run(function):
        q, k, v = (torch.randn(5, H, D, generator=torch.Generator().manual_seed(i)).half() for i in range(3))
        tables = torch.arange(16, 21), torch.tensor([0, 5]), torch.tensor([[1]]), torch.tensor([5])
        out, pool = q.new_zeros(5, H, 32 if v_inside_k else D), torch.zeros(shape, dtype=dtype)
        function(q, k, v, *tables, out, *outside(pool))
        return out, pool

    check_in_place(run, step, dynamic)


def check_in_place(run, step, dynamic):
    actual, (code,) = run_and_get_code(run, torch.compile(step, dynamic=dynamic, fullgraph=True))
    assert_same_bits(actual, run(step))
    body = code[code.index("def call(") : code.index("return (", code.index("def call("))]
    assert "empty_strided" not in body
    assert "cpp_fused" not in body


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        pytest.param(name, dynamic, marks=() if (name, dynamic) in QUICK else pytest.mark.slow)
        for name in POOLS
        for dynamic in (False, True)
    ],
)
def test_a_step_writes_the_pool_in_place(name, dynamic):
    check_step(name, dynamic)


def check_quantized_step(name, views_are_inputs, dynamic):
    form = fmha.formats.get(name)

    def step(x, slots, cu_seqlens_q, page_table, seqlens_k, out, *pool):
        k = fmha.formats.Views(*pool) if views_are_inputs else form.views(pool[0][P:])
        fmha.quantize_kv(x, k.cache, k.descale, slots, tail=k.tail)
        v = k.first(512)
        options = fmha.formats.options(k, v)
        fmha.batch_prefill_out(
            x, k.cache, v.cache, cu_seqlens_q, page_table, out, seqlens_k=seqlens_k, **options
        )

    def run(function):
        x = torch.randn(5, 1, form.head_size or 512, generator=torch.Generator().manual_seed(0)).half()
        tables = torch.arange(16, 21), torch.tensor([0, 5]), torch.tensor([[1]]), torch.tensor([5])
        out, pool = x.new_zeros(5, 1, 512), form.allocate(2 * P, S, 1, x.shape[2])
        function(x, *tables, out, *(form.views(pool[P:]) if views_are_inputs else [pool]))
        return out, pool

    check_in_place(run, step, dynamic)


@pytest.mark.parametrize(
    ("name", "views_are_inputs", "dynamic"),
    [
        pytest.param(name, as_inputs, dynamic, marks=pytest.mark.slow if dynamic else ())
        for name in ("fp8_ds_mla", "deepseek_v4", "nvfp4")
        for as_inputs in (False, True)
        for dynamic in (False, True)
        if as_inputs or name != "deepseek_v4"  # Inductor copies a pool with padded pages to view its tail
    ],
)
def test_a_step_quantizes_into_the_pool_in_place(name, views_are_inputs, dynamic, caplog):
    check_quantized_step(name, views_are_inputs, dynamic)
    assert "uncompiled" not in caplog.text


@compilers
@pytest.mark.parametrize("name", ["nvfp4", "int8_per_token_head"])
@pytest.mark.parametrize("views_are_inputs", [False, True])
def test_k_and_v_are_quantized_into_one_pool(compiler, name, views_are_inputs):
    form, new = fmha.formats.get(name), torch.randn(2, 3, H, D)

    def views(pool):
        return [form.views(half) for half in pool.chunk(2)]

    def write(k, v, *pool):
        fmha.formats.write(k, v, *(pool if views_are_inputs else views(*pool)), torch.arange(3), 0.5, 2.0)

    pools = [form.allocate(2 * P, S, H, D) for _ in range(2)]
    for pool, function in zip(
        pools, (write, torch.compile(write, backend=compiler, fullgraph=True)), strict=True
    ):
        function(*new, *(views(pool) if views_are_inputs else [pool]))
    assert all(half.any() for half in pools[0].chunk(2))
    assert_same_bits(pools[1:], pools[:1])


@compilers
def test_a_tail_may_share_only_the_descales_pool(compiler):
    def write(x, cache, rest):
        fmha.quantize_kv(x, cache, rest[..., :2].view(torch.float32), torch.arange(2), tail=rest[..., 8:])

    x = torch.randn(2, H, D + 8)
    pools = [
        [torch.zeros(P, S, H, D, dtype=torch.int8), torch.zeros(P, S, H, 16, dtype=FP16)] for _ in range(2)
    ]
    write(x, *pools[0])
    torch.compile(write, fullgraph=True, backend=compiler)(x, *pools[1])
    assert_same_bits(*pools)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unbound", "two inputs", "bytes"])
def test_inference_mode(name):
    with torch.inference_mode():
        check_step(name, True)


@pytest.mark.slow
@pytest.mark.parametrize("views_are_inputs", [False, True])
def test_quantizing_in_inference_mode(views_are_inputs):
    with torch.inference_mode():
        check_quantized_step("fp8_ds_mla", views_are_inputs, True)


@pytest.mark.slow
def test_the_older_functionalization_which_vllm_selects():
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        check_step("unbound", True)
        check_quantized_step("fp8_ds_mla", False, True)


def into_a_stack(q, attend):
    outs, lses = q.new_zeros(2, *q.shape), torch.zeros(2, H, len(q))
    for i in range(2):
        attend(q, outs[i], lses[i], window_left=3 * i)
    return outs, lses


def into_the_last_rows(q, attend):
    rows = q.new_ones(2 * len(q) + 3, H, D)
    attend(q, rows[len(rows) - len(q) :])
    return [rows]


def over_q(q, attend):
    attend(q, q)
    return [q]


def over_q_in_a_fused_tensor(q, attend):
    fused = torch.cat([-q, q], 1)
    attend(fused[:, H:], fused[:, H:])
    return [fused]


def over_a_clone(q, attend):
    out = q.clone()
    attend(q, out)
    return q, out


def over_the_source_of_a_clone(q, attend):
    rows = torch.cat([q, q])
    attend(rows[1 : len(q) + 1].clone(), rows[: len(q)])
    return [rows]


def into_a_view_of_a_clone(q, attend):
    stack = torch.stack([q, q, -q, q * 2])
    copy = stack[2:].clone()
    attend(q, copy[1])
    return stack + 0, copy + 0


@compilers
@pytest.mark.parametrize(
    "program",
    [
        into_a_stack,
        into_the_last_rows,
        over_q,
        over_q_in_a_fused_tensor,
        over_a_clone,
        over_the_source_of_a_clone,
        into_a_view_of_a_clone,
    ],
)
def test_results_land_where_they_do_in_eager_mode(program, compiler):
    def whole(batch):
        def attend(q, out, lse=None, **options):
            fmha.batch_prefill_out(q, *batch.args[1:], out, lse, **batch.options, **options)

        return program(batch.q, attend)

    compiled = torch.compile(whole, fullgraph=True, backend=compiler)
    for rows in (4, 9, 6):  # the second length makes it symbolic
        actual, expected = (f(make_batch([rows], [20], heads=H, causal=True)) for f in (compiled, whole))
        assert_same_bits(actual, expected)


@compilers
def test_moving_tokens_within_the_pool(compiler):
    def shift(pool):
        k, v = pool[0, 1].clone(), pool[1, 1].clone()
        fmha.append_kv(k, v, pool[0], pool[1], torch.arange(S + 1, 2 * S + 1))

    pool = torch.randn(2, P, S, H, D).half()
    expected = pool.clone()
    shift(expected)
    torch.compile(shift, fullgraph=True, backend=compiler)(pool)
    assert_same_bits([pool], [expected])


@compilers
@pytest.mark.parametrize(
    "copy",
    [torch.clone, lambda x: x * 1, lambda x: torch.empty_like(x).copy_(x)],
    ids=["clone", "mul", "copy_"],
)
def test_appending_to_a_copy_of_a_layer(copy, compiler):
    def fork(k, pool):
        k_cache, v_cache = copy(pool[1, 0]), copy(pool[1, 1])
        fmha.append_kv(k, -k, k_cache, v_cache, torch.arange(2))
        return k_cache + 1, v_cache + 1, pool + 1

    arguments = torch.randn(2, H, D), torch.randn(2, 2, P, S, H, D)
    assert_same_bits(torch.compile(fork, fullgraph=True, backend=compiler)(*arguments), fork(*arguments))


@pytest.mark.slow
def test_a_pool_that_torch_writes_first_is_not_copied():
    def step(k, pool, slots):
        pool[:, slots] = 0
        fmha.append_kv(k, -k, pool[0], pool[1], slots)

    arguments = torch.randn(2, H, D), torch.randn(2, P, S, H, D), torch.arange(2)
    _, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), *arguments)
    assert f"empty_strided_cpu((2, {P}" not in code
    assert "fmha._clone" not in code


def test_an_exported_program_holds_the_public_op():
    class Append(torch.nn.Module):
        def forward(self, k, pool, slots):
            fmha.append_kv(k, -k, pool[0], pool[1], slots)
            return pool[1, 0, :2] + 0

    k, pool = torch.randn(2, H, D).half(), torch.zeros(2, P, S, H, D).half()
    program = torch.export.export(Append(), (k, pool, torch.arange(2))).run_decompositions()
    assert "fmha.append_kv.default" in program.graph_module.code
    assert torch.equal(program.module()(k, pool, torch.arange(2)), -k)


def test_a_decomposed_program_keeps_both_writes_to_a_pool_that_it_views_twice():
    class Append(torch.nn.Module):
        def forward(self, k, pool, slots):
            fmha.append_kv(k, -k, fp8(pool)[0], fp8(pool)[1], slots)

    k, pools = torch.randn(2, H, D).half(), [torch.zeros(2, P, S, H, D, dtype=torch.uint8) for _ in range(2)]
    program = torch.export.export(Append(), (k, pools[0].clone(), torch.arange(2))).run_decompositions()
    for module, pool in zip((program.module(), Append()), pools, strict=True):
        module(k, pool, torch.arange(2))
    assert torch.equal(*pools)


def test_code_cached_for_other_versions_is_not_used():
    tags = []

    def backend(module, _inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return module

    with torch.compiler.config.patch(cache_key_tag="theirs"):
        append = torch.compile(fmha.append_kv, backend=backend, fullgraph=True)
        append(*torch.zeros(2, 1, H, D), *torch.zeros(2, P, S, H, D), torch.arange(1))
        torch.compile(torch.neg, backend=backend)(torch.zeros(1))
    assert tags[0].startswith("theirs[fmha ")
    assert tags[1] == "theirs"
