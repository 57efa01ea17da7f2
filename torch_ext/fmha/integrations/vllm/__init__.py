"""The vLLM plugin: `--attention-backend FMHA`. See docs/vllm.md."""

from typing import Any

from fmha.integrations._versions import version_objection

NAME = "FMHA"
VERSIONS = ("0.35", "0.36")


def register() -> None:
    """Waits for a user to ask for our name. vLLM calls this in every process, whatever its version.

    It is both a general plugin and a platform plugin, whose None means "no platform". The general ones come
    too late for `LLM(attention_config=...)`.
    """
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
    except ImportError:  # such a release answers our name with its own error
        return
    AttentionBackendEnum._member_map_ = _Members(AttentionBackendEnum._member_map_)


class _Members(dict[str, Any]):
    """vLLM's back ends by name. It has no hook for a choice, but every spelling of one is looked up here."""

    def __missing__(self, name: str) -> Any:
        if name != NAME:
            raise KeyError(name)
        return _activate()


def _activate() -> Any:
    """Adds our back end to vLLM, and returns its member of the enum."""
    import vllm

    if reason := version_objection("vLLM", vllm.__version__, VERSIONS):
        raise RuntimeError(reason)
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from .selection import take_part_in_selection

    if NAME not in AttentionBackendEnum.__members__:
        # A plain dict again, since vLLM looks the name up to see that it is free.
        AttentionBackendEnum._member_map_ = dict(AttentionBackendEnum._member_map_)
        register_backend(NAME, f"{__name__}.backend.FmhaBackend")
        # A spawned engine core or worker unpickles its configuration before it loads the general plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_activate, ())
        take_part_in_selection(AttentionBackendEnum[NAME])
    return AttentionBackendEnum[NAME]
