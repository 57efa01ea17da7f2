"""The vLLM plugin: `--attention-backend FMHA`. See docs/vllm.md."""

NAME = "FMHA"


def register() -> None:
    """vLLM calls this in each of its processes. It loads the back end only if a user asks for it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.backend.FmhaBackend")
