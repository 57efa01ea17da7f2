"""The vLLM plugin: `--attention-backend FMHA`. See docs/vllm.md."""

from typing import Any

NAME = "FMHA"


def register() -> None:
    """Adds our name to vLLM's back ends. The back end itself is loaded only if a user asks for it.

    vLLM calls this as a general plugin, and before that as a platform plugin, where None means "no
    platform". The general plugins alone come too late for `LLM(attention_config=...)`.
    """
    _registered_member()


def _registered_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.backend.FmhaBackend")
        # A spawned engine core or worker unpickles its configuration before it loads the general plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_registered_member, ())
    return AttentionBackendEnum[NAME]
