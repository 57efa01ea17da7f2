"""Raises for an unsupported option, and describes any error in one line."""


def refuse(**requested: object) -> None:
    """Raises if any value is true, naming those keywords: `refuse(dropout_p=dropout_p != 0)`."""
    if names := [name for name, asked in requested.items() if asked]:
        raise NotImplementedError(f"fmha does not support {', '.join(names)}")


def one_line(error: BaseException) -> str:
    """The error's cause, which is never empty."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    # With TORCH_SHOW_CPP_STACKTRACES, torch's errors go on with a stack.
    text = " ".join(str(error).partition("\nException raised from ")[0].splitlines())
    if isinstance(error, MemoryError):
        return f"out of memory ({text})" if text else "out of memory"
    return text or type(error).__name__
