"""Models that know nothing of fmha, and reach it through `scaled_dot_product_attention`."""

import pytest
import torch
from transformers import AutoModel

from tests.integrations import hub
from tests.integrations.test_sdpa import fmha_is_on

pytestmark = pytest.mark.thorough


@torch.no_grad()
def assert_all_attention_is_ours(run):
    expected = run()
    with fmha_is_on() as left:
        actual = run()
    assert not left
    assert not torch.equal(actual, expected)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_a_real_vision_transformer():
    name = "facebook/dinov2-small"
    model = AutoModel.from_pretrained(name, **hub.require(name))
    image = torch.nn.functional.interpolate(torch.randn(2, 3, 8, 8), 224, mode="bicubic")
    assert_all_attention_is_ours(lambda: model(image).last_hidden_state)


def test_a_small_random_diffusion_model():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=32,
    ).eval()
    latents, text, is_word = (
        torch.randn(2, 4, 16, 16),
        torch.randn(2, 7, 32),
        torch.arange(14).view(2, 7) < 11,
    )
    assert_all_attention_is_ours(lambda: model(latents, 10, text, encoder_attention_mask=is_word).sample)
