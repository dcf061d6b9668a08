"""The jinja2 environment for wgsl/. `$$` starts a statement, clear of WGSL's own braces."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from wgvk import errors
from wgvk.files import WGSL_FOLDERS
from wgvk.layout.symbolic import product

if TYPE_CHECKING:
    import jinja2


@cache
def _environment() -> jinja2.Environment:
    import jinja2  # which a start from cached schedules never needs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(WGSL_FOLDERS),
        block_start_string="{$",
        block_end_string="$}",
        line_statement_prefix="$$",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        cache_size=-1,  # a plain dict: a Ctrl-C can leave the lock of jinja2's own cache held
        bytecode_cache=jinja2.FileSystemBytecodeCache(pattern="wgvk-%s"),
    )
    environment.globals.update(product=product, errors=errors)
    return environment


def load(name: str) -> jinja2.Template:
    """A template from wgsl/."""
    return _environment().get_template(name)


def render_block(name: str, block: str, variables: Mapping[str, Any]) -> str:
    """One block of a template from wgsl/."""
    template = load(name)
    return "".join(template.blocks[block](template.new_context(dict(variables))))
