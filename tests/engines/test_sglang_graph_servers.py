"""Whole SGLang servers as a GPU runs them: with SGLang's own graph runners, padding and overlap scheduler."""

import pytest

from tests.engines import sglang_models, tiny_models
from tests.engines.sglang_servers import answer_in_graphs
from tests.engines.test_sglang_speculation_servers import NEW_TOKENS, check_own_drafts, drafted_by
from tests.engines.tiny_models import check_against_eager

pytestmark = pytest.mark.timeout(1200)
ATTEND = "fmha::batch_prefill"


def check(network, folder, flags="", **options):
    run = answer_in_graphs(folder, flags, **options)
    for answer in run.answers:
        check_against_eager(network, answer.prompt, answer)
    assert len(run.replays) >= 5
    assert "disable_overlap_schedule=False" in run.log.replace("': ", "=")
    return run


def test_llama(tmp_path):
    run = check(tiny_models.save(tiny_models.llama(), tmp_path), tmp_path)
    assert {replay["ops"].count(ATTEND) for replay in run.replays} == {2}
    assert "runs the model's attention on" in run.log


def test_tables_that_do_not_outlive_their_step_are_caught(tmp_path):
    network = tiny_models.save(tiny_models.llama(), tmp_path)
    run = answer_in_graphs(tmp_path, TABLES_LAST_ONE_STEP="1")
    for answer in run.answers:
        with pytest.raises(AssertionError):
            check_against_eager(network, answer.prompt, answer)


def test_mla(tmp_path):
    check(tiny_models.save(sglang_models.deepseek_v3(), tmp_path), tmp_path, "--page-size 16")


def test_sliding_layers_with_a_pool_of_their_own(tmp_path):
    run = check(tiny_models.save(sglang_models.gpt_oss(), tmp_path), tmp_path)
    assert "SWAKVPool" in run.log


def test_a_hybrid_model(tmp_path):
    """SGLang wraps our back end in its own for the convolutions, whose Triton kernels are interpreted."""
    network = tiny_models.save(tiny_models.lfm2(), tmp_path)
    # With a radix cache for the convolutions' states, SGLang turns its overlap scheduler off for LFM2.
    flags = "--max-mamba-cache-size 64 --disable-radix-cache"
    run = check(network, tmp_path, flags, SGLANG_MAMBA_CONV_DTYPE="float32")
    assert {replay["ops"].count(ATTEND) for replay in run.replays} == {1}


def test_tensor_parallelism_on_two_workers(tmp_path):
    network = tiny_models.save(tiny_models.llama(), tmp_path)
    # SGLang uses NCCL whenever it can load it, and this environment's torch is the one for CUDA.
    run = check(
        network, tmp_path, "--tp-size 2", SGLANG_CPU_OMP_THREADS_BIND="0|0", SGLANG_NCCL_SO_PATH="none"
    )
    assert len({replay["pid"] for replay in run.replays}) == 2


def check_speculation(network, folder, flags):
    run = check(network, folder, flags, new_tokens=NEW_TOKENS)
    for step in ("drafts", "verification", "decoder"):  # the last is the draft's extend step
        assert f"planned {step}: graph=True host_lens=False" in run.log
    return run


@pytest.mark.parametrize(("branches", "tokens"), [(1, 4), (2, 11)])
def test_a_model_drafts_for_itself(tmp_path, branches, tokens):
    network = tiny_models.save(tiny_models.llama(), tmp_path)
    run = check_speculation(network, tmp_path, drafted_by("STANDALONE", tmp_path, branches, tokens))
    check_own_drafts(network, run.answers, branches)


def test_eagle(tmp_path):
    sglang_models.save_eagle_draft(tmp_path / "draft")
    network = tiny_models.save(tiny_models.llama(), tmp_path)
    check_speculation(network, tmp_path, drafted_by("EAGLE", tmp_path / "draft", 2, 6))
