"""What an op writes may not share memory with another argument, unless the result is still right."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmha
from fmha.testing import make_batch
from tests.backends import GPU_LIKE, on
from tests.helpers import FP16, FP32, assert_same_bits, simple


def batch_with_every_tensor():
    options = dict(q_descale="head", k_descale="token", v_descale="request", mask_density=0.5)
    options |= dict(sink_logits=torch.zeros(2), alibi_slopes=torch.ones(2), q_offsets=torch.tensor([3]).int())
    options |= dict(tail_dim=16, v_tail_dim=16, out_scale=[2.0])
    return make_batch([4], [20], heads=2, kv_heads=2, poison=0, **options)


def tensors_of(batch):
    names = ("q", "k_cache", "v_cache", "cu_seqlens_q", "page_table")
    return dict(zip(names, batch.args, strict=True)) | {
        name: x for name, x in batch.options.items() if isinstance(x, torch.Tensor)
    }


def sharing_memory(first, second):
    """Copies of both that start at one address, where `first`'s values lie."""
    memory = torch.zeros(max(first.nbytes, second.nbytes), dtype=torch.uint8)
    a, b = (memory[: x.nbytes].view(x.dtype).view(x.shape) for x in (first, second))
    return a.copy_(first), b


@pytest.mark.parametrize("result", ["out", "lse"])
def test_a_result_over_any_input_is_refused(backend, result):
    batch = batch_with_every_tensor()
    for name, tensor in tensors_of(batch).items():
        if (result, name) == ("out", "q"):
            continue
        results = dict(out=torch.zeros_like(batch.q), lse=torch.zeros(2, 4))
        moved, results[result] = sharing_memory(tensor, results[result])
        call = batch.replace(**{name: moved})
        with pytest.raises(
            RuntimeError, match=f"{result} is written, so it must not share memory with {name}"
        ):
            backend.batch_prefill_out(*call.args, *results.values(), **call.options)
        assert_same_bits([moved], [tensor])


def test_quantize_kv_writes_over_no_other_argument(backend):
    pool = dict(cache=torch.zeros(2, 4, 1, 16, dtype=torch.int8), descale=torch.zeros(2, 4, 1, 1))
    positional = dict(x=torch.ones(2, 1, 24), **pool, slots=torch.arange(2))
    good = positional | dict(tail=torch.zeros(2, 4, 1, 8, dtype=FP16), global_descale=torch.ones(1))
    good |= {f"v_{name}": good[name].clone() for name in ("cache", "descale", "tail", "global_descale")}
    good["v"] = good["x"].clone()
    results = "cache", "descale", "tail", "v_cache", "v_descale", "v_tail"
    for written, other in itertools.product(results, good):
        if written != other:
            call = good | dict(zip((other, written), sharing_memory(good[other], good[written]), strict=True))
            complaint = f"{written} is written.* with {other}|{other} is written.* with {written}"
            with pytest.raises(RuntimeError, match=complaint):
                backend.quantize_kv(*[call.pop(name) for name in positional], **call)


def test_results_over_each_other_or_themselves_are_refused(backend):
    batch = simple([4], [20], heads=2)
    out, lse = torch.zeros_like(batch.q), torch.zeros(2, 4)
    for results, complaint in [
        (sharing_memory(out, lse), "lse is written, so it must not share memory with out"),
        ((out.as_strided(out.shape, (64, 64, 1)), lse), "out is written, so its elements"),
        ((out.as_strided(out.shape, (128, 56, 1)), lse), "out is written, so its elements"),
        ((out, lse.as_strided(lse.shape, (3, 1))), "lse is written, so its elements"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            backend.batch_prefill_out(*batch.args, *results, **batch.options)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("channels", [slice(0, 64), slice(0, 32), slice(32, 64)], ids=str)
def test_out_may_take_the_place_of_q(backend, channels, num_splits):
    size = channels.stop - channels.start
    batch = make_batch([70, 2], [90, 300], kv_heads=2, v_head_dim=size, padding_rows=2, num_splits=num_splits)
    expected, _ = backend.check(batch)
    backend.batch_prefill_out(*batch.args, batch.q[..., channels], None, **batch.options)
    assert_same_bits([batch.q[..., channels]], [expected])


def test_out_over_other_rows_of_q_is_refused(backend):
    batch = simple([2], [9], heads=2)
    memory = torch.zeros(3, 2, 64, dtype=FP16)
    shifted = memory.flatten()[8 : 8 + 256].view(2, 2, 64)
    for out in (memory[1:], memory[:2].transpose(0, 1), shifted):
        with pytest.raises(RuntimeError, match="only row for row"):
            backend.batch_prefill_out(memory[:2], *batch.args[1:], out, None, **batch.options)


def test_arguments_may_interleave(backend):
    batch = simple([3], [20], heads=2)
    expected = backend.check(batch)
    rows = torch.zeros(3, 2, 144, dtype=FP16)
    q, out, lse = rows[..., :64].copy_(batch.q), rows[..., 64:128], rows.view(FP32)[..., 64].T
    lengths = rows.view(torch.int32)[1, :1, 65].copy_(batch.options["seqlens_k"])
    backend.batch_prefill_out(q, *batch.args[1:], out, lse, **batch.options | dict(seqlens_k=lengths))
    assert_same_bits((out, lse), expected)


def new_rows_and_pool():
    k, v = torch.randn(2, 2, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    return k, v, torch.zeros(2, 3, 4, 2, 64, dtype=FP16), torch.tensor([1, 6])


def test_caches_over_anything_else_are_refused(backend):
    k, v, pool, slots = new_rows_and_pool()
    flat = pool.flatten()
    call = dict(k=k, v=v, k_cache=pool[0], v_cache=pool[1], slots=slots)
    for change, complaint in [
        (dict(v_cache=pool[0]), "k_cache is written, so it must not share memory with v_cache"),
        (dict(v_cache=flat[64:][: pool[0].numel()].view_as(pool[0])), "k_cache .* with v_cache"),
        (dict(v_cache=pool[1].as_strided(pool[1].shape, (256, 128, 64, 1))), "v_cache .* its elements"),
        (dict(slots=flat.view(torch.int64)[:2]), "k_cache .* with slots"),
        (dict(k=pool[0, 0, :2]), "k_cache .* with k$"),
        (dict(k=pool[1, 1, 1:3]), "v_cache .* with k$"),
        (dict(v=pool[1, 0, :2]), "v_cache .* with v$"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            backend.append_kv(*(call | change).values())
    with pytest.raises(RuntimeError, match=r"k_cache .* with v_descale"):
        backend.append_kv(*call.values(), v_descale=flat.view(FP32)[:1])
    assert not pool.any()


def test_k_alone_is_held_apart_from_its_cache_too(backend):
    k, _, (cache, _), slots = new_rows_and_pool()
    with pytest.raises(RuntimeError, match=r"k_cache .* with k$"):
        backend.append_kv(cache[0, :2], None, cache, None, slots)
    with pytest.raises(RuntimeError, match=r"k_cache .* with slots"):
        backend.append_kv(k, None, cache, None, cache.view(torch.int64).flatten()[:2])


@pytest.mark.parametrize("name", ["key_spans", "key_indices"])
def test_a_result_over_the_chosen_keys_is_refused(backend, name):
    batch = simple([3], [20])
    out = torch.zeros_like(batch.q)
    with pytest.raises(RuntimeError, match=f"out is written, .* with {name}"):
        backend.batch_prefill_out(
            *batch.args, out, None, **batch.options, **{name: out.view(torch.int32)[:, 0, :2]}
        )


def test_the_caches_may_be_one_if_k_and_v_are(backend):
    k, _, (cache, _), slots = new_rows_and_pool()
    backend.append_kv(k, k[..., :32], cache, cache[..., :32], slots)
    assert_same_bits([cache.flatten(0, 1)[slots]], [k])
    with pytest.raises(RuntimeError, match="with v_cache"):
        backend.append_kv(k, k, cache, cache, slots, k_descale=torch.tensor(2.0))


@pytest.mark.parametrize("k_first", [True, False])
def test_the_caches_may_view_one_pool_a_page_apart(backend, k_first):
    k, v, pool, _ = new_rows_and_pool()
    pool, slots = pool.flatten(0, 1), torch.tensor([1, 10])
    caches = (pool[:-1], pool[1:]) if k_first else (pool[1:], pool[:-1])
    backend.append_kv(k, v, *caches, slots)
    assert_same_bits([cache.flatten(0, 1)[slots] for cache in caches], [k, v])
    if not backend.gpu_like:
        with pytest.raises(RuntimeError, match=r"slot [15] of k_cache .* with slot [15] of v_cache"):
            backend.append_kv(k, v, *caches, torch.tensor([5, 1]))


def test_the_cpu_copies_one_page_of_a_pool_to_another():
    pool = torch.randn(2, 3, 4, 2, 64, generator=torch.Generator().manual_seed(0))
    fmha.append_kv(*pool[:, 1], *pool, torch.arange(8, 12))
    assert torch.equal(pool[:, 2], pool[:, 1])


@on(*GPU_LIKE)
def test_a_gpu_cannot_see_that_the_pages_differ(backend):
    pool = new_rows_and_pool()[2]
    with pytest.raises(RuntimeError, match=r"k_cache .* with k$"):
        backend.append_kv(*pool[:, 1], *pool, torch.arange(8, 12))


def test_a_source_in_a_written_slot_of_a_vectorized_cache_is_refused():
    k_cache, v_cache = torch.zeros(2, 1, 2, 8, 8).half(), torch.zeros(2, 1, 1, 16, 8).half()
    k, v = torch.ones(1, 1, 16).half(), k_cache[1, 0, 1, 2:4].view(1, 1, 16)
    for slot in range(16):
        if slot in (10, 11):
            with pytest.raises(RuntimeError, match=f"slot {slot} of k_cache"):
                fmha.append_kv(k, v, k_cache, v_cache, torch.tensor([slot]))
        else:
            fmha.append_kv(k, v, k_cache, v_cache, torch.tensor([slot]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=7, max_size=7))
def test_a_call_is_refused_exactly_if_elements_collide(numbers):
    batch = simple([3], [1], heads=2, head_dim=8, dtype=FP32)
    places = torch.arange(400)
    layouts = [((3, 2, 8), (*numbers[:2], 1), numbers[2]), ((2, 3), numbers[3:5], numbers[5] + numbers[6])]
    written = list(itertools.chain(*(places.as_strided(*layout).flatten().tolist() for layout in layouts)))
    memory = torch.zeros(400)
    results = [memory.as_strided(*layout) for layout in layouts]
    if len(set(written)) < len(written):
        with pytest.raises(RuntimeError, match="share memory"):
            fmha.batch_prefill_out(*batch.args, *results, **batch.options)
    else:
        fmha.batch_prefill_out(*batch.args, *results, **batch.options)
        assert_same_bits(results, fmha.batch_prefill(*batch.args, **batch.options))


@pytest.mark.parametrize("steps", [(2, 2), (2, 4), (4, 6)], ids=str)
def test_many_interleaved_rows_are_told_apart(steps):
    rows = 200_000  # more than the search would try one by one
    batch = simple([1], [1], head_dim=8, v=1)
    memory = torch.zeros(6 * rows, 1, 8, dtype=FP16)
    q, out = (memory[start::step][:rows] for start, step in enumerate(steps))
    fmha.batch_prefill_out(q, *batch.args[1:], out, None, **batch.options)
    assert out.count_nonzero() == 8
