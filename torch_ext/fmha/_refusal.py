"""How an adapter turns down an option of its host that the ops cannot honour."""


def refuse(**requested: object) -> None:
    """Raises if any value is true, naming those keywords: `refuse(dropout_p=dropout_p != 0)`."""
    if names := [name for name, asked in requested.items() if asked]:
        raise NotImplementedError(f"fmha does not support {', '.join(names)}")
