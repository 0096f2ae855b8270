"""The errors that opkiln raises. Each is an `Error` and also the fitting built-in exception."""


class Error(Exception):
    """Base of every error that opkiln raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value or shape that is not allowed."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class UnsupportedError(Error, ValueError):
    """A declaration uses something that opkiln cannot build or differentiate."""


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """A declaration asks a tensor for a method that it does not have."""


class OutOfRangeError(Error, IndexError):
    """An index leaves its tensor."""


class ExecutionError(Error, RuntimeError):
    """A kernel could not be compiled, loaded or run."""
