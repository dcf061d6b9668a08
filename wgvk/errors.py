"""Every error that wgvk raises on purpose. Each is also the built-in that fits."""

from collections.abc import Iterable


class Error(Exception):
    """Base class of wgvk's errors."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value, such as a shape that does not fit."""


class MissingMethodError(ArgumentError, KeyError):
    """A model has no method of that name."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class ArgumentTypeError(Error, TypeError):
    """An argument is missing, surplus, or of the wrong type or dtype."""


class OutOfRangeError(Error, IndexError):
    """An index or a dimension is out of range."""


class OutOfMemoryError(Error, MemoryError):
    """The adapter or the host cannot hold a tensor."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, and wgvk or the adapter cannot carry it out."""


class DynamicSizeError(UnsupportedError):
    """A size is dynamic where it has to be fixed. `symbols` names what it depends on."""

    def __init__(self, message: str, symbols: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.symbols = sorted(symbols)


class Float64Error(UnsupportedError):
    """Vulkan lacks a function for float64."""

    def __init__(self, message: str) -> None:
        advice = "; convert to float32, or compile with precision='fp32'"
        super().__init__(message if advice in message else message + advice)


class StateError(Error, RuntimeError):
    """A call came out of order, or the object or adapter that it needs is not there."""


class FileError(Error, ValueError):
    """A model's file is damaged, incomplete or of another kind."""


class MissingWeightsError(FileError):
    """A .pte file's weights are in a .ptd file that has not been given."""


class AccessError(Error, OSError):
    """A file cannot be opened or written."""


class MissingFileError(AccessError, FileNotFoundError):
    """A file or its folder does not exist."""


class DeviceError(Error, RuntimeError):
    """A torch tensor's device or memory does not suit an operator."""


class ShaderError(Error, ValueError):
    """A shader does not compile."""


class HalfOverflowError(Error, OverflowError):
    """Under `precision="fp16"`, a value is too large to be stored."""
