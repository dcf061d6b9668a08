"""Stand-ins for classes written in C, whose constructors cannot be patched."""

from collections.abc import Callable
from typing import Any


def divert(module: Any, name: str, make: Callable[..., Any]) -> None:
    """Replaces a class by one whose calls go to `make(construct, ...)`.

    The original's instances and subclasses count as its own.
    """
    original = getattr(module, name)
    can_extend = bool(original.__flags__ & _BASE_TYPE)

    class Diverting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **options: Any) -> Any:
            construct = super().__call__ if can_extend else original
            return (
                make(construct, *args, **options)
                if cls is stand_in
                else construct(*args, **options)
            )

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, kind: type) -> bool:
            return (
                issubclass(kind, original) if cls is stand_in else type.__subclasscheck__(cls, kind)
            )

    stand_in = Diverting(name, (original,) * can_extend, {"__module__": module.__name__})
    setattr(module, name, stand_in)


_BASE_TYPE = 1 << 10  # CPython's flag for a class that can have subclasses
