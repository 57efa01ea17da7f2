"""One compiled function, called with other views of a pool and with inputs that overlap in other ways."""

import pytest
import torch
from functorch.compile import aot_function, nop
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import fmha
from tests.helpers import E4M3, assert_rows, assert_same_bits
from tests.ops.test_compiled_writes import compilers

pytestmark = pytest.mark.thorough

LAYERS, P, S, H, D = 3, 3, 4, 2, 16
SLOTS, STARTS, TABLE = torch.arange(2), torch.tensor([0, 2]), torch.tensor([[0]])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()  # torch's caches on disk stay on: their keys leave out offsets too


def attend(q, k_cache, v_cache, **options):
    return fmha.batch_prefill(q, k_cache, v_cache, STARTS, TABLE, seqlens_k=STARTS[1:], **options)[0]


def layer(x, k_cache, v_cache):
    fmha.append_kv(x, -x, k_cache, v_cache, SLOTS)
    return attend(x, k_cache, v_cache)


def latent_layer(x, cache, values):
    fmha.append_kv(x, None, cache, None, SLOTS)
    return attend(x, cache, values)


def scaled_layer(x, k_cache, v_cache, descale):
    fmha.append_kv(x, -x, k_cache, v_cache, SLOTS, k_descale=descale)
    return attend(x, k_cache, v_cache, k_descale=descale)


def write_results(x, q, out):
    cache = torch.cat([x, -x])[None]
    fmha.batch_prefill_out(q, cache, cache, STARTS, TABLE, out, seqlens_k=STARTS[1:])
    return q + 0


class Layer(torch.nn.Module):
    def __init__(self, pages):
        super().__init__()
        self.k_cache, self.v_cache = map(torch.nn.Buffer, pages.unbind(1))

    def forward(self, x):
        return layer(x, self.k_cache, self.v_cache)


def packed_rows(pool):
    """Bytes of K, of V and of an fp32 descale of 2."""
    pool[..., 2 * D :].view(torch.float32).fill_(2)
    descale = pool[..., 2 * D :].view(torch.float32)[..., 0]
    return pool[..., :D].view(E4M3), pool[..., D : 2 * D].view(E4M3), descale


def in_order(shape):
    return lambda: torch.arange(torch.Size(shape).numel()).view(shape) / 1000


def fused_pages():
    return torch.zeros(LAYERS, P, 2, S, H, D)


# The function, its pool, and the views that layer i gets. No two views of one call share a byte.
APART = {
    "fused pages": (layer, fused_pages, lambda pool, i: pool[i].unbind(1)),
    "swapped halves": (layer, fused_pages, lambda pool, i: (pool[i, :, i % 2], pool[i, :, 1 - i % 2])),
    "detached": (layer, fused_pages, lambda pool, i: [x.detach() for x in pool[i].unbind(1)]),
    "parameters": (
        layer,
        fused_pages,
        lambda pool, i: [torch.nn.Parameter(x, requires_grad=False) for x in pool[i].unbind(1)],
    ),
    "layers in a page": (layer, in_order((P, LAYERS, 2, S, H, D)), lambda pool, i: pool[:, i].unbind(1)),
    "fused channels": (layer, in_order((LAYERS, P, S, H, 2 * D)), lambda pool, i: pool[i].split(D, -1)),
    "descales in the pool": (
        scaled_layer,
        lambda: torch.zeros(LAYERS, P, S, H, 2 * D + 4, dtype=torch.uint8),
        lambda pool, i: packed_rows(pool[i]),
    ),
    "one layer's pages": (
        lambda x, pages: layer(x, *pages.unbind(1)),
        fused_pages,
        lambda pool, i: [pool[i]],
    ),
    "one layer's bytes": (
        lambda x, pages: layer(x, *pages.view(E4M3).unbind(1)),
        lambda: fused_pages().byte(),
        lambda pool, i: [pool[i]],
    ),
    "a module's buffers": (lambda x, module: module(x), fused_pages, lambda pool, i: [Layer(pool[i])]),
    "out beside q": (write_results, in_order((LAYERS, 2, 2, H, D)), lambda pool, i: pool[i].unbind(1)),
}
OVERLAPPING = {
    "V inside K": (latent_layer, in_order((LAYERS, P, S, H, D)), lambda pool, i: (pool[i], pool[i, ..., :8])),
    "pages apart": (layer, in_order((LAYERS, P + 1, S, H, D)), lambda pool, i: (pool[i, :-1], pool[i, 1:])),
    "out over q": (write_results, in_order((LAYERS, 2, H, D)), lambda pool, i: (pool[i], pool[i])),
    "apart, then V inside K": (
        latent_layer,
        in_order((LAYERS, P, S, H, D)),
        lambda pool, i: (pool[i], (pool if i else pool.clone())[i, ..., :8]),
    ),
    "V inside K, then apart": (
        latent_layer,
        in_order((LAYERS, P, S, H, D)),
        lambda pool, i: (pool[0], (pool + i if i else pool)[0, ..., :8]),
    ),
    "V inside a K of its own": (
        latent_layer,
        in_order((P, S, H, D)),
        lambda pool, i: (pool, pool[..., 8 * (i % 2) :][..., :8]),
    ),
    "V inside K, with no common base": (
        latent_layer,
        in_order((LAYERS, P, S, H, D)),
        lambda pool, i: (pool[i], pool[i].detach()[..., :8]),
    ),
}


def check_layers(case, order=range(LAYERS), **compile_options):
    function, new_pool, views = case

    def serve(run):
        pool, rows = new_pool(), torch.randn(2, LAYERS, 2, H, D, generator=torch.Generator().manual_seed(0))
        return [*(run(step[i], *views(pool, i)) for step in rows for i in order), pool]

    assert_same_bits(serve(torch.compile(function, fullgraph=True, **compile_options)), serve(function))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_each_layer_keeps_its_own_cache(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def step(q, x, k_cache, v_cache, slots, seqlens_k):
        fmha.append_kv(x, x, k_cache, v_cache, slots)
        return fmha.batch_prefill(q, k_cache, v_cache, STARTS, TABLE, seqlens_k=seqlens_k)[0]

    pool, q = fused_pages(), torch.zeros(2, H, D)
    for token in range(2):
        for i in range(LAYERS):
            indices = torch.tensor([token]), torch.tensor([token + 1])
            assert_rows(step(q, torch.full((1, H, D), i + 1.0), *pool[i].unbind(1), *indices), i + 1)


@compilers
@pytest.mark.parametrize("name", APART)
def test_one_graph_serves_views_that_share_no_byte(name, compiler, caplog):
    counter = CompileCounterWithBackend(compiler)
    check_layers(APART[name], backend=counter)
    assert counter.frame_count == 1
    assert "uncompiled" not in caplog.text


@compilers
@pytest.mark.parametrize("name", OVERLAPPING)
def test_views_that_overlap_otherwise_run_uncompiled(name, compiler, caplog):
    check_layers(OVERLAPPING[name], backend=compiler)
    assert caplog.text.count("make the other from it inside the function") == 1


@compilers
def test_views_that_overlap_as_they_did_stay_compiled(compiler, caplog):
    for layer_index in (0, 1):  # the second must not find the first one's code on disk
        torch.compiler.reset()
        check_layers(OVERLAPPING["V inside K"], order=[layer_index], backend=compiler)
    assert "uncompiled" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "name", ["fused pages", "descales in the pool", "V inside K", "V inside a K of its own"]
)
@pytest.mark.parametrize(
    ("mode", "dynamic"), [(torch.no_grad, True), (torch.inference_mode, False), (torch.inference_mode, True)]
)
def test_dynamic_shapes_and_modes_without_autograd(name, mode, dynamic, compiler):
    with mode():
        check_layers((APART | OVERLAPPING)[name], backend=compiler, dynamic=dynamic)


@compilers
def test_the_layers_index_may_be_an_argument(compiler):
    def indexed_layer(x, pool, i):
        return layer(x, *pool[i].unbind(1))

    check_layers((indexed_layer, fused_pages, lambda pool, i: (pool, i)), backend=compiler)


def ahead_of_time(function, *example, backend):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(function, fullgraph=True, backend=backend).aot_compile((example, {}))


@compilers
def test_aot_compile_serves_views_that_share_no_byte(compiler):
    x, pool, expected = torch.ones(2, H, D), fused_pages(), fused_pages()
    compiled = ahead_of_time(layer, x, *pool[0].unbind(1), backend=compiler)
    for i in range(LAYERS):
        assert_same_bits([compiled(x + i, *pool[i].unbind(1))], [layer(x + i, *expected[i].unbind(1))])
    assert_same_bits([pool], [expected])


@compilers
def test_aot_compile_refuses_views_that_overlap_whenever_they_come(compiler):
    x, pool = torch.ones(2, H, D), torch.zeros(2, P, S, H, D)
    with pytest.raises(RuntimeError, match=r"cannot be compiled ahead of time.*Pass one of the two"):
        ahead_of_time(latent_layer, x, pool[0], pool[0, ..., :8], backend=compiler)
    compiled = ahead_of_time(latent_layer, x, pool[0], pool[1, ..., :8], backend=compiler)
    with pytest.raises(RuntimeError, match=r"cannot be compiled ahead of time.*Pass one of the two"):
        compiled(x, pool[0], pool[0, ..., :8])
    assert not pool.any()


def test_aot_function_takes_an_interleaved_pool_only_as_one_input():
    def append(x, slots, k_cache, v_cache):
        fmha.append_kv(x, -x, k_cache, v_cache, slots)
        return x + 1

    def append_to_pages(x, slots, pages):
        return append(x, slots, *pages.unbind(1))

    x, pool, expected = torch.ones(2, H, D), fused_pages(), fused_pages()
    with pytest.raises(RuntimeError, match="Pass the pool as one input"):
        aot_function(append, nop)(x, SLOTS, *pool[0].unbind(1))
    assert not pool.any()

    compiled = aot_function(append_to_pages, nop)
    for i in range(LAYERS):
        compiled(x + i, SLOTS, pool[i]), append_to_pages(x + i, SLOTS, expected[i])
    assert_same_bits([pool], [expected])


@compilers
def test_an_overlap_that_eager_mode_refuses_is_refused_with_nothing_written(compiler):
    compiled, pool = torch.compile(layer, fullgraph=True, backend=compiler), fused_pages()
    compiled(torch.zeros(2, H, D), *pool[0].unbind(1))
    with pytest.raises(RuntimeError, match="k_cache is written, so it must not share memory with v_cache"):
        compiled(torch.ones(2, H, D), pool[1, :, 0], pool[1, :, 0])
    assert not pool.any()


@pytest.mark.slow
def test_a_graph_of_several_layers_copies_no_cache():
    def model(x, *caches):
        for i in range(LAYERS):
            x = layer(x, *caches[2 * i : 2 * i + 2])
        return x

    def run(function):
        pool, x = fused_pages(), in_order((2, H, D))()
        return function(x, *(view for pages in pool for view in pages.unbind(1))), pool

    actual, (code,) = run_and_get_code(run, torch.compile(model, fullgraph=True))
    assert_same_bits(actual, run(model))
    allocations = [line for line in code.splitlines() if "= empty_strided_cpu(" in line]
    assert all(f"empty_strided_cpu((2, {H}, {D})," in line for line in allocations)
