"""What only a real GPU shows: streams, devices, synchronisation and graphs."""

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.backends import needs_gpu
from tests.helpers import assert_same_bits

pytestmark = needs_gpu()
split_modes = pytest.mark.parametrize("num_splits", [0, 1, 4])


def serving_batch(q_lens=(70, 1, 1), kv_lens=(90, 3000, 5), **options):
    """Every tensor has the same shape whatever the lengths, as under a captured graph."""
    slack = dict(padding_rows=300 - sum(q_lens), table_slack=256 - -(-max(kv_lens) // 16), pool_pages=400)
    return make_batch(q_lens, kv_lens, kv_heads=2, causal=True, **slack, **options)


def all_ops(batch):
    """Attention through every op: K and V are appended to slot -1, and the one part merges into itself."""
    rows = batch.q[:, :2]
    fmha.append_kv(rows, rows, batch.k_cache, batch.v_cache, batch.page_table.new_full([len(rows)], -1))
    out, lse = fmha.batch_prefill(*batch.args, **batch.options)
    fmha.batch_prefill_out(*batch.args, out, lse, **batch.options)
    return fmha.merge_states(out[None], lse[None])


@split_modes
def test_runs_on_the_current_stream(num_splits):
    """flashinfer 924"""
    batch = serving_batch(num_splits=num_splits).to("cuda")
    late = batch.replace(q=torch.full_like(batch.q, torch.nan))
    all_ops(late)  # loading a kernel can wait for the device, which would hide a wrong stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.q.copy_(batch.q)
        result = all_ops(late)
    torch.cuda.synchronize()
    assert_close(result, *batch.args, **batch.options)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_runs_on_the_device_of_its_tensors():
    """flashinfer 924"""
    for device in ("cuda:0", "cuda:1"):
        batch = serving_batch().to(device)
        with torch.cuda.device(0):
            result = all_ops(batch)
            assert torch.cuda.current_device() == 0
        assert result[0].device == batch.q.device
        assert_close(result, *batch.args, **batch.options)


@pytest.mark.parametrize("name", ["k_cache", "cu_seqlens_q", "page_table", "seqlens_k", "k_descale"])
def test_a_tensor_left_on_the_host_is_named(name):
    host = serving_batch(k_descale="tensor")
    batch = host.to("cuda").replace(**{name: host.options.get(name, getattr(host, name, None))})
    with pytest.raises(RuntimeError, match=name):
        fmha.batch_prefill(*batch.args, **batch.options)


@split_modes
def test_never_waits_for_the_device(num_splits):
    batch = serving_batch(num_splits=num_splits).to("cuda")
    all_ops(batch)  # loads the kernels and fills the allocator's cache
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    asleep = torch.cuda.current_stream().record_event()
    all_ops(batch)
    assert not asleep.query()


@split_modes
@pytest.mark.parametrize("validate", ["0", "1"])
def test_graph_replays_with_other_lengths(num_splits, validate, monkeypatch):
    monkeypatch.setenv("FMHA_VALIDATE", validate)
    static = serving_batch([1, 1, 1], [4, 4, 4], num_splits=num_splits, max_seqlen_q=1, max_seqlen_k=4).to(
        "cuda"
    )
    all_ops(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = all_ops(static)

    for lengths in (([70, 1, 1], [90, 3000, 5]), ([0, 300, 0], [0, 4096, 7]), ([1, 0, 0], [1, 0, 0])):
        batch = serving_batch(*lengths)
        for target, source in zip(static.args, batch.args, strict=True):
            target.copy_(source)
        static.options["seqlens_k"].copy_(batch.options["seqlens_k"])
        graph.replay()
        assert_close(result, *batch.args, **batch.options)


def test_streams_share_no_scratch():
    batches = [serving_batch(num_splits=8, seed=seed).to("cuda") for seed in range(4)]
    expected = [all_ops(batch) for batch in batches]
    torch.cuda.synchronize()
    results = []
    for batch in batches:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            results.append(all_ops(batch))
    torch.cuda.synchronize()
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_split_scratch_does_not_grow_with_the_rows():
    def scratch_bytes(rows):
        batch = make_batch([rows], [1024], heads=8, num_splits=64).to("cuda")
        out = torch.empty_like(batch.q)
        torch.cuda.reset_peak_memory_stats()
        fmha.batch_prefill_out(*batch.args, out, None, **batch.options)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert scratch_bytes(200_000) <= scratch_bytes(20_000) + 2**21  # the allocator rounds sizes up
