"""The process that chat.py starts: jinja2's sandbox, set up as chat templates expect it."""

import contextlib
import json
import sys
import time
from typing import Any, NoReturn

_MOST_BYTES = 1 << 30


class _RefusalError(Exception):
    """The template's own complaint."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: dict[str, Any], most_characters: int) -> str:
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Marks the assistant's part, which matters only in training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    text = environment.from_string(template).render({"tools": None, "documents": None} | variables)
    if len(text) > most_characters:
        raise OverflowError(f"it gives {len(text):,} characters")
    return text


def _main() -> None:
    template, variables, most_characters, sys.path[:] = json.load(sys.stdin)
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    try:
        answer = "text", _render(template, json.loads(variables), most_characters)
    except _RefusalError as error:
        answer = "refusal", f"{error!s:.300}"
    except Exception as error:
        answer = "failure", f"{error!r:.300}"
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
