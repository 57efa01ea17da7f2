"""The two ways in which interpreting fails."""


class UnknownPtx(NotImplementedError):
    """An instruction, modifier, operand or directive that the interpreter does not have."""


class Fault(AssertionError):
    """The kernel does something whose result the manual leaves undefined."""
