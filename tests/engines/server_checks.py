"""What both engines' servers must show. `ours` ran with our back end, and `own` with the engine's."""

import pytest
import torch

from tests.engines import model
from tests.engines.serving import CHUNK, NEW_TOKENS


@pytest.mark.timeout(1200)  # the first test starts both servers
class ServerChecks:
    def test_greedy_tokens_are_those_of_the_engines_own_attention(self, ours, own):
        assert own.calls == []
        for answer, expected in zip(ours.answers, own.answers, strict=True):
            assert len(answer.tokens) == NEW_TOKENS
            assert answer.tokens == expected.tokens
            # A wrong key or two need not change a token.
            assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)

    def test_every_uncached_token_went_through_the_op_in_every_layer(self, ours):
        tokens = sum(answer.prompt_tokens - answer.cached_tokens + NEW_TOKENS - 1 for answer in ours.answers)
        assert sum(sum(call.q_lens) for call in ours.calls) == model.LAYERS * tokens
        assert {call.dtype for call in ours.calls} == {torch.float32}

    def test_prefills_were_chunked_and_batched_with_decodes(self, ours):
        uncached = [answer.prompt_tokens - answer.cached_tokens for answer in ours.answers]
        assert max(sum(call.q_lens) for call in ours.calls) <= CHUNK < min(uncached[:3])
        assert any(min(call.q_lens) == 1 < max(call.q_lens) for call in ours.calls)

    def test_the_prefix_cache_hit(self, ours):
        hits = [answer.cached_tokens >= CHUNK for answer in ours.answers]
        assert hits == [False, True, True, False, True, True]
        assert any(len(set(call.first_pages)) < len(call.first_pages) for call in ours.calls)
