"""Each drop-in's names, order, kinds and defaults, against the peer's source. For aiter, see its tests."""

import ast
import importlib
import inspect
from inspect import Parameter
from operator import attrgetter

import pytest
import torch

from fmha.compat import flashinfer
from tests.integrations.peer_sources import FLASH_ATTN, FLASHINFER, VLLM, parse

PAGED, RAGGED = "BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"
DECODE, SINK = "BatchDecodeWithPagedKVCacheWrapper", "BatchAttentionWithAttentionSinkWrapper"
SPARSE = "__init__ reset_workspace_buffer plan run forward"


def same(names, of=None):
    """Functions, or the methods of a class, to which we add no argument."""
    return {f"{of}.{name}" if of else name: "" for name in names.split()}


def methods(name, more=""):
    """With the keyword-only arguments that are ours alone."""
    unchanged = same(f"__init__ reset_workspace_buffer run {more}", of=name)
    return unchanged | {f"{name}.{method}": "return_lse" for method in ("forward", "forward_return_lse")}


# By release, file and module of fmha.compat: the functions, each with the keyword-only arguments that we add.
ENTRY_POINTS = {
    (FLASH_ATTN, "flash_attn/flash_attn_interface.py", "flash_attn"): {
        "flash_attn_func": "",
        "flash_attn_qkvpacked_func": "",
        "flash_attn_kvpacked_func": "",
        "flash_attn_varlen_func": "seqused_k",
        "flash_attn_varlen_qkvpacked_func": "",
        "flash_attn_varlen_kvpacked_func": "",
        "flash_attn_with_kvcache": "",
    },
    (FLASH_ATTN, "flash_attn/bert_padding.py", "flash_attn.bert_padding"): {
        "pad_input": "",
        "unpad_input": "",
    },
    (FLASH_ATTN, "flash_attn/layers/rotary.py", "flash_attn.layers.rotary"): {"apply_rotary_emb": ""},
    (FLASH_ATTN, "hopper/flash_attn_interface.py", "flash_attn_interface"): {
        "flash_attn_func": "return_attn_probs sinks",
        "flash_attn_varlen_func": "return_attn_probs page_table only_qv return_softmax_lse sinks out",
        "flash_attn_with_kvcache": "only_qv sinks out",
        "flash_attn_qkvpacked_func": "",
        "flash_attn_combine": "",
        "get_scheduler_metadata": "",
    },
    (VLLM, "vllm/vllm_flash_attn/flash_attn_interface.py", "vllm_flash_attn"): {
        "flash_attn_varlen_func": "",
        "get_scheduler_metadata": "",
        "is_fa_version_supported": "",
        "fa_version_unsupported_reason": "",
    },
    (FLASHINFER, "flashinfer/prefill.py", "flashinfer.prefill"): methods(PAGED, "plan")
    | methods(RAGGED, "plan")
    | same("single_prefill_with_kv_cache"),
    (FLASHINFER, "flashinfer/decode.py", "flashinfer.decode"): methods(DECODE)
    | same("fast_decode_plan single_decode_with_kv_cache")
    | same("__init__", of="CUDAGraphBatchDecodeWithPagedKVCacheWrapper"),
    (FLASHINFER, "flashinfer/mla/_batch_mla/_wrapper.py", "flashinfer.mla"): same(
        "__init__ plan run", of="BatchMLAPagedAttentionWrapper"
    ),
    (FLASHINFER, "flashinfer/sparse.py", "flashinfer.sparse"): same(SPARSE, of="BlockSparseAttentionWrapper")
    | same(SPARSE, of="VariableBlockSparseAttentionWrapper"),
    (FLASHINFER, "flashinfer/attention/_core.py", "flashinfer.attention"): {f"{SINK}.__init__": ""},
    (FLASHINFER, "flashinfer/cascade.py", "flashinfer.cascade"): same("merge_state merge_states")
    | same("merge_state_in_place")
    | same("__init__ reset_workspace_buffer plan run", of="MultiLevelCascadeAttentionWrapper")
    | same("__init__ begin_forward forward", of="BatchDecodeWithSharedPrefixPagedKVCacheWrapper")
    | same("__init__ begin_forward forward", of="BatchPrefillWithSharedPrefixPagedKVCacheWrapper"),
    (FLASHINFER, "flashinfer/page.py", "flashinfer.page"): {
        "append_paged_kv_cache": "",
        "append_paged_mla_kv_cache": "",
        "get_batch_indices_positions": "",
        "get_seq_lens": "",
        "nvfp4_quantize_append_paged_kv_cache": "",
        "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping": "",
    },
    (FLASHINFER, "flashinfer/quantization/fp4_quantization.py", "flashinfer.fp4_quantization"): same(
        "e2m1_and_ufp8sf_scale_to_float"
    ),
}


def constant(module, node):
    """The value of a literal, of a torch dtype, or of a name to which `module` assigns one."""
    if isinstance(node, ast.Name):
        assignments = (child for child in module.body if isinstance(child, ast.Assign))
        return constant(module, next(x.value for x in assignments if ast.unparse(x.targets[0]) == node.id))
    return getattr(torch, node.attr) if isinstance(node, ast.Attribute) else ast.literal_eval(node)


def theirs(module, qualified_name):
    node = module
    for name in qualified_name.split("."):  # the last of each name, which follows its overloads
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]
    args = node.args
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    groups = [
        (Parameter.POSITIONAL_ONLY, [(arg, None) for arg in args.posonlyargs]),
        (Parameter.POSITIONAL_OR_KEYWORD, zip(args.args, defaults, strict=True)),
        (Parameter.VAR_POSITIONAL, [(args.vararg, None)]),
        (Parameter.KEYWORD_ONLY, zip(args.kwonlyargs, args.kw_defaults, strict=True)),
        (Parameter.VAR_KEYWORD, [(args.kwarg, None)]),
    ]
    return [
        (arg.arg, kind, Parameter.empty if default is None else constant(module, default))
        for kind, group in groups
        for arg, default in group
        if arg is not None
    ]


def ours(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize(
    ("release", "path", "module", "name", "added"),
    [
        # The other two releases are 55 and 113 MB.
        pytest.param(
            *key, name, added, id=f"{key[2]}.{name}", marks=() if key[0] is FLASH_ATTN else pytest.mark.slow
        )
        for key, functions in ENTRY_POINTS.items()
        for name, added in functions.items()
    ],
)
def test_signature(release, path, module, name, added):
    expected = theirs(parse(release, path), name)
    actual = ours(attrgetter(name)(importlib.import_module(f"fmha.compat.{module}")))
    assert actual[: len(expected)] == expected
    rest = [(extra, kind, default is Parameter.empty) for extra, kind, default in actual[len(expected) :]]
    assert rest == [(extra, Parameter.KEYWORD_ONLY, False) for extra in added.split()]


@pytest.mark.slow
def test_decodes_plan_spells_out_what_flashinfers_takes_as_args_and_kwargs():
    module = parse(FLASHINFER, "flashinfer/decode.py")
    by_position = constant(module, ast.Name("_BATCH_DECODE_PLAN_LEGACY_POS_ARGS"))
    leading = [p for p in theirs(module, f"{DECODE}.plan") if p[1] is Parameter.POSITIONAL_OR_KEYWORD]
    defaults = {name: default for name, _, default in theirs(module, f"{DECODE}._plan_impl")[len(leading) :]}
    following = [(name, Parameter.POSITIONAL_OR_KEYWORD, defaults.pop(name)) for name in by_position]
    keywords = [(name, Parameter.KEYWORD_ONLY, default) for name, default in defaults.items()]
    assert ours(flashinfer.BatchDecodeWithPagedKVCacheWrapper.plan) == leading + following + keywords
