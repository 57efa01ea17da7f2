"""Holds one architecture, as a small random model, to its own eager attention."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from fmha.integrations.transformers import NAME, enable
from fmha.integrations.transformers.attention import attend
from tests.integrations.architectures import configs
from tests.integrations.architectures.inputs import Inputs, guesses, paddings
from tests.integrations.random_models import assert_generate_batch_matches, assert_near, generate_batch

EQUAL, REFUSED, NOT_BUILT, FAILED = "equal", "refused", "not built", "FAILED"
MAX_PARAMETERS = 40_000_000
# The classes that can generate come first.
_AUTO_CLASSES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_MAPPING,
)


class Outcome(NamedTuple):
    status: str
    detail: str


class _NotServedError(Exception):
    """transformers cannot make this call on this model, whatever the attention."""


class _Comparison:
    """Makes each call on both models. A call that eager attention cannot make proves nothing."""

    def __init__(self) -> None:
        self.equal: list[str] = []
        self.refused: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.reached: set[torch.nn.Module] = set()  # the layers whose results were compared
        self.stock_error = "no input is known"

    def compare(self, label: str, call: Callable[[Any], Any], stock: Any, ours: Any) -> bool:
        """Whether the stock model could make the call."""
        try:
            torch.manual_seed(0)
            expected = call(stock)
            if not all(x.isfinite().all() for x in expected.values()):
                raise ValueError("eager attention's result is not finite")
        except Exception as error:
            self.stock_error = describe(error)
            return False
        self.expect(label, lambda: assert_near(call(ours), expected))
        return True

    def expect(self, label: str, assertion: Callable[[], object]) -> None:
        layers: set[torch.nn.Module] = set()
        AttentionInterface.register(
            NAME, lambda layer, *a, **kw: layers.add(layer) or attend(layer, *a, **kw)
        )
        try:
            torch.manual_seed(0)
            assertion()
        except _NotServedError:
            pass
        except Exception as error:
            (self.refused if "fmha does not support" in str(error) else self.failed)[label] = describe(error)
        else:
            self.equal.append(label)
            self.reached |= layers
        finally:
            AttentionInterface.register(NAME, attend)


@torch.no_grad()
def check(model_type: str) -> Outcome:
    """Takes the first size at which every attention layer runs, or else that at which most do."""
    try:
        kind = _model_class(CONFIG_MAPPING[model_type])
    except Exception as error:
        return Outcome(NOT_BUILT, describe(error))
    attempts, tried = [], []
    for sizes in configs.SIZES:
        if not sizes.cuts_layers and any(share for share, _ in attempts):
            break  # all layers take long, so they are the last resort
        try:
            config = configs.small_config(kind.config_class, sizes)
        except Exception as error:
            attempts.append((0, Outcome(NOT_BUILT, describe(error))))
            continue
        if config.to_dict() in tried:
            continue
        tried.append(config.to_dict())
        outcome, share = _check_config(kind, config)
        if share == 1 or outcome.status in (REFUSED, FAILED):
            return outcome
        attempts.append((share, outcome))
    return max(attempts, key=lambda attempt: attempt[0])[1]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _model_class(config: type[PreTrainedConfig]) -> type[PreTrainedModel]:
    module = __import__(config.__module__.replace(".configuration_", ".modeling_"), fromlist=["*"])
    classes = [x for x in vars(module).values() if inspect.isclass(x) and issubclass(x, PreTrainedModel)]
    classes = [x for x in classes if x.config_class is config and x.forward is not torch.nn.Module.forward]
    mapped = [mapping[config] for mapping in _AUTO_CLASSES if config in mapping]
    if hasattr(config, "is_decoder") and not getattr(config, "is_encoder_decoder", False):
        # An encoder such as BERT, which has a language model's head too.
        mapped.sort(key=lambda kind: not getattr(kind, "__name__", "").endswith("Model"))
    if found := [x for x in mapped if x in classes] + classes + [x for x in mapped if inspect.isclass(x)]:
        return found[0]
    raise LookupError("no model has this config; it belongs to a part of another")


def _check_config(kind: type[PreTrainedModel], config: PreTrainedConfig) -> tuple[Outcome, float]:
    """The outcome, and the share of the attention layers that it covers."""
    try:
        with torch.device("meta"):
            empty = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    except Exception as error:
        return Outcome(NOT_BUILT, describe(error)), 0
    try:
        enable(empty)
    except NotImplementedError as error:
        return Outcome(REFUSED, describe(error)), 0
    try:
        if empty.num_parameters() > MAX_PARAMETERS:
            raise MemoryError(f"{empty.num_parameters()} parameters")
        stock = _random_model(kind, config)
        ours = copy.deepcopy(stock)
    except Exception as error:
        return Outcome(NOT_BUILT, describe(error)), 0
    enable(ours)

    comparison = _Comparison()
    for path, part in ours.named_modules():
        # A tower that the whole model did not reach is run by itself.
        if isinstance(part, PreTrainedModel) and (part is ours or _layers(part) - comparison.reached):
            _compare_part(comparison, path, stock.get_submodule(path), part)
    with torch.device("meta"):
        comparison.expect("building from the config", lambda: kind(copy.deepcopy(ours.config)))

    if comparison.failed:
        return Outcome(FAILED, "\n    ".join(f"{label}: {x}" for label, x in comparison.failed.items())), 0
    if refusals := [x for label, x in comparison.refused.items() if "forward" in label]:
        return Outcome(REFUSED, refusals[0]), 0
    if not comparison.reached:
        cause = (
            comparison.stock_error if _layers(ours) else "it has no layer that calls an attention function"
        )
        return Outcome(NOT_BUILT, cause), 0 if _layers(ours) else 1
    layers = _layers(ours) | comparison.reached
    detail = f"{len(comparison.equal)} calls, {len(comparison.reached)} of {len(layers)} layers"
    return Outcome(EQUAL, detail), len(comparison.reached) / len(layers)


def _random_model(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Default weights are so small, and so many gates start at 0, that a wrong mask could go unseen."""
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            if parameter.dim() > 1:
                parameter.normal_(0, 0.6 * max(parameter.shape[-1], parameter[0].numel()) ** -0.5)
            elif parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.3)
    return model


def _layers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules that call an attention function."""
    codes = {x: getattr(inspect.unwrap(type(x).forward), "__code__", None) for x in model.modules()}
    return {x for x, code in codes.items() if code and "ALL_ATTENTION_FUNCTIONS" in code.co_names}


def _compare_part(comparison: _Comparison, path: str, stock: PreTrainedModel, ours: PreTrainedModel) -> None:
    for candidates in guesses(stock):
        for inputs in candidates:
            label = f"{path} on {next(iter(inputs))}".strip()
            compare = partial(comparison.compare, stock=stock, ours=ours)
            variants = paddings(inputs)
            (first, _), *others = variants.items()
            if not compare(f"{label}, forward with {first}", partial(_forward, inputs)):
                continue
            for name, variant in others:
                compare(f"{label}, forward with {name}", partial(_forward, variant))
            comparison.expect(f"{label}, output_attentions", partial(_assert_gives_weights, inputs, ours))
            if not path and stock.can_generate():
                prompts = {
                    x: y for x, y in variants.get("left padding", inputs).items() if "decoder" not in x
                }
                for cache in (None, "static"):
                    compare(f"{label}, generate with cache {cache}", partial(_generate, prompts, cache))
                if set(inputs) == {"input_ids", "attention_mask"}:
                    comparison.expect("generate_batch", partial(_assert_generate_batch_is_right, stock, ours))
            break


def _forward(inputs: Inputs, model: PreTrainedModel) -> dict[str, Tensor]:
    return dict(_tensors("output", model(**copy.deepcopy(inputs))))


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}", item)


def _generate(inputs: Inputs, cache: str | None, model: PreTrainedModel) -> dict[str, Tensor]:
    tokens = configs.WINDOW + 2 if model.config.is_encoder_decoder else 3
    settings = dict(min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, cache_implementation=cache)
    output = model.generate(
        **copy.deepcopy(inputs), **settings, output_logits=True, return_dict_in_generate=True
    )
    return dict(_tensors("logits", output.logits))


def _assert_gives_weights(inputs: Inputs, model: PreTrainedModel) -> None:
    model(**inputs, output_attentions=True)
    raise AssertionError("output_attentions was not refused")


def _assert_generate_batch_is_right(stock: PreTrainedModel, ours: PreTrainedModel) -> None:
    """It equals eager attention's `forward` or `generate_batch`, or ends in an error where that does too."""
    try:
        assert_generate_batch_matches(stock, ours)
    except AssertionError:  # Moshi's pool has a window that its mask lacks
        for actual, expected in zip(generate_batch(ours), generate_batch(copy.deepcopy(stock)), strict=True):
            assert actual.generated_tokens == expected.generated_tokens, "the tokens differ"
            assert_near(torch.tensor(actual.logprobs), torch.tensor(expected.logprobs))
    except Exception as error:
        try:
            assert_generate_batch_matches(stock, copy.deepcopy(stock))
        except Exception:
            raise _NotServedError from None
        raise error
