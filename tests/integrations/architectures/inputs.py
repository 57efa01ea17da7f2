"""Guesses a model's inputs from the names of its arguments. Eager attention shows which guess is right."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tests.integrations.random_models import PROMPTS, padded

Inputs = dict[str, Any]
BATCH = len(PROMPTS)
SIDE = 12  # of an image, in patches, where the config leaves that open
# Arguments that mark the real tokens or frames of each request.
PADDING = (
    "attention_mask",
    "decoder_attention_mask",
    "padding_mask",
    "input_features_mask",
    "feature_attention_mask",
)


def guesses(model: PreTrainedModel) -> list[Iterator[Inputs]]:
    """For images, audio and text alone, the inputs that may suit `model`, padded on the right."""
    config, names = model.config, set(inspect.signature(model.forward).parameters)
    return [
        _with_text(model, names, _images(config, names), "image"),
        _with_text(model, names, _audio(config, names), "audio"),
        iter([_text(config, names, PROMPTS) | _decoder_text(names)] if "input_ids" in names else []),
    ]


def paddings(inputs: Inputs) -> dict[str, Inputs]:
    """Models build their masks in other ways if there is no padding, or no mask at all."""
    masks = [name for name in PADDING if name in inputs]
    if not masks:
        return {"no mask": inputs}
    variants = {
        "right padding": inputs,
        "a mask of ones": inputs | {name: torch.ones_like(inputs[name]) for name in masks},
        "no mask": {name: x for name, x in inputs.items() if name not in masks},
    }
    if "input_ids" in inputs:
        order = inputs["attention_mask"].argsort(stable=True)
        by_token = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        variants["left padding"] = inputs | {x: inputs[x].gather(1, order) for x in by_token if x in inputs}
    return variants


def _text(config: PreTrainedConfig, names: set[str], prompts: list[list[int]]) -> Inputs:
    text = padded("right", prompts)
    if {"encoder_hidden_states", "encoder_attention_mask"} <= names and _is_decoder(config):
        real = padded("right", [prompt[:14] for prompt in PROMPTS])["attention_mask"]
        states = torch.randn(*real.shape, config.hidden_size)
        text |= dict(encoder_hidden_states=states, encoder_attention_mask=real)
    return {name: x for name, x in text.items() if name in names}


def _is_decoder(config: PreTrainedConfig) -> bool:
    """Whether this is the half of a model that attends to an encoder's output."""
    return config.model_type.endswith("decoder")


def _decoder_text(names: set[str]) -> Inputs:
    text = padded("right", [prompt[:14] for prompt in PROMPTS])
    return {f"decoder_{name}": x for name, x in text.items() if f"decoder_{name}" in names}


def _with_text(
    model: PreTrainedModel, names: set[str], media: Iterator[Inputs], kind: str
) -> Iterator[Inputs]:
    config = model.config
    for inputs in media:
        inputs = inputs | _decoder_text(names)
        token = _find(config, f"{kind}_token_id", f"{kind}_token_index")
        if "input_ids" not in names:
            yield inputs
        elif token is None:
            yield inputs | _text(config, names, PROMPTS)
        elif count := _placeholders(model, inputs, kind):
            start, end = (_find(config, f"vision_{edge}_token_id") or 7 for edge in ("start", "end"))
            text = _text(config, names, [[5, start, *[token] * count, end, *prompt] for prompt in PROMPTS])
            types = {"token_type_ids", "mm_token_type_ids"} & names if kind == "image" else ()
            yield inputs | text | dict.fromkeys(types, (text["input_ids"] == token).long())


def _placeholders(model: PreTrainedModel, inputs: Inputs, kind: str) -> int | None:
    """How many tokens stand for one image or sound."""
    with contextlib.suppress(Exception):  # a wrong guess
        encode = getattr(model.base_model, f"get_{kind}_features", None) or getattr(
            model, f"get_{kind}_features"
        )
        names = inspect.signature(encode).parameters
        features = encode(**{name: x for name, x in inputs.items() if name in names}).pooler_output
        return sum(x.numel() for x in features) // model.get_input_embeddings().embedding_dim // BATCH
    return None


def _images(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    name = _first(names, "pixel_values", "pixel_values_videos", *["hidden_states"] * ("grid_thw" in names))
    if name is None:
        return
    config = getattr(config, "vision_config", None) or config
    patch = _side(_find(config, "patch_size", "spatial_patch_size") or 16)
    size = _side(_find(config, "image_size") or 8 * patch)
    channels = _find(config, "num_channels", "in_channels") or 3
    frames = _find(config, "num_frames", "frames_per_clip") or 2
    grid, area = torch.tensor([[1, SIDE, SIDE]] * BATCH), channels * patch * patch
    extras = dict(
        image_grid_thw=grid,
        grid_thw=grid,
        merge_sizes=torch.full((BATCH,), 2),
        image_merge_sizes=torch.full((BATCH,), 2),
        spatial_shapes=grid[:, 1:],
        target_sizes=grid[:, 1:],
        image_sizes=torch.full((BATCH, 2), size),
    )
    extras = {key: x for key, x in extras.items() if key in names}
    shapes = [(BATCH, *tiles, channels, size, size) for tiles in ([], [1], [frames])]
    if {"image_grid_thw", "grid_thw", "target_sizes"} & names:  # the patches of all images lie end to end
        patches = BATCH * SIDE**2
        shapes = [
            (patches, area),
            (patches, 2 * area),
            (1, channels, patch, patches * patch),
            (patches, channels, patch, patch),
            (1, patches, channels, patch, patch),
        ]
    for shape in shapes:
        yield extras | {name: torch.randn(shape)}
    # Each image is a row of patches, padded at its end.
    positions = torch.cat(
        [torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)), torch.full((9, 2), -1)]
    )
    positions = positions.repeat(BATCH, 1, 1)
    layouts = dict(
        image_position_ids=positions,
        pixel_position_ids=positions,
        pixel_attention_mask=(positions[..., 0] >= 0).long(),
    )
    yield (
        extras
        | {key: x for key, x in layouts.items() if key in names}
        | {name: torch.rand(*positions.shape[:2], area)}
    )


def _audio(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    name = _first(names, "input_features", "input_values")
    if name is None:
        return
    config = getattr(config, "audio_config", None) or config
    bins = _find(config, "num_mel_bins", "feature_size", "input_feat_per_channel", "input_dim") or 80
    frames = 2 * (_find(config, "max_source_positions") or 100)
    masks = PADDING[2:] if "input_ids" in names else (*PADDING[2:], "attention_mask")
    shapes = [((bins, frames), frames), ((frames, bins), frames)]
    if name == "input_values":
        shapes = [
            ((8000,), 8000),
            ((1, 16000), 16000),
            *shapes,
            ((_find(config, "max_length") or 1, bins), 1),
        ]
    if "feature_lens" in names:  # the frames of all sounds lie end to end
        lengths = torch.tensor([430, 70, 210])
        yield {name: torch.randn(bins, int(lengths.sum())), "feature_lens": lengths}
    for shape, length in shapes:
        real = torch.arange(length) < torch.tensor([[length], [length // 2], [length * 3 // 4]])
        sound = {name: torch.randn(BATCH, *shape)}
        if mask := _first(names, *masks):
            yield sound | {mask: real.long()}
            yield sound | {mask: real}
        yield sound


def _first(names: set[str], *wanted: str) -> str | None:
    return next((name for name in wanted if name in names), None)


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[-1]


def _find(config: PreTrainedConfig, *names: str) -> Any:
    """The first of these fields that `config` or one of its parts has."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return next((x for part in parts if part is not None and (x := _find(part, *names)) is not None), None)
