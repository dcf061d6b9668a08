"""Refuses a module that remembers its calls in anything but its buffers, which a trace freezes.

A module may change itself and still be right: it may keep a last result, or fill a table on first
use. The test is that a call after another computes just what it would as the first.
"""

from collections.abc import Hashable, Iterator

from wgvk.errors import UnsupportedError
from wgvk.fx.sandbox import Sandbox, sandboxed
from wgvk.fx.snapshots import Snapshot
from wgvk.fx.trials import Point, Trials
from wgvk.layout.symbolic import bounds

_MOST_NAMED = 3


def refuse_hidden_state(trials: Trials) -> None:
    """For a module that changes as it runs."""
    for earlier, later in _pairs_of_sizes(trials):
        (changed, remembering), (_, forgetting) = (
            _second_call(trials, earlier, later, forgets) for forgets in (False, True)
        )
        if remembering != forgetting:
            differing = [x for x in changed if remembering.get(x) != forgetting.get(x)]
            names = ", ".join(x.strip() for x in (differing or changed)[:_MOST_NAMED])
            raise UnsupportedError(
                f"the module keeps state in the attribute {names}; make it a buffer of fixed "
                "sizes, with register_buffer. If it is a cache, fill it by a call of the largest "
                "sizes before compiling"
            )


def _pairs_of_sizes(trials: Trials) -> Iterator[tuple[Point, Point]]:
    """What is kept may be a size, so each dynamic one both grows and shrinks between two calls."""
    other: dict[str, int] = {}
    for size in trials.size.symbols:
        example, (low, high) = trials.program.examples[name := str(size)], bounds(size)
        for value in (example // 2, example - 1, example + 1, 2 * example):
            if max(low, 2) <= value <= high and trials.accepts({**other, name: value}):
                other[name] = value
                break
    yield other, {}
    if other:
        yield {}, other


def _second_call(
    trials: Trials, earlier: Point, later: Point, forgets: bool
) -> tuple[list[str], dict[str, Hashable]]:
    """The paths that the first of two calls changes, and all that the second gives and leaves."""
    module = trials.module
    with sandboxed(module) as sandbox:
        start, buffers = Snapshot(module), dict(module.named_buffers(remove_duplicate=False))
        before = _numbered(start, sandbox)
        trials.call(sandbox.inputs(trials.inputs_at(earlier), "earlier"))
        carried = {
            name: x
            for name, x in module.named_buffers(remove_duplicate=False)
            if name in buffers and (x.shape, x.dtype) == (buffers[name].shape, buffers[name].dtype)
        }
        after = _numbered(Snapshot(module), sandbox)
        changed = [x for x in after | before if after.get(x) != before.get(x) and x not in carried]
        if forgets:
            start.restore()
            for name, buffer in carried.items():
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer)
        inputs = sandbox.inputs(trials.inputs_at(later), "later")
        results = _numbered(Snapshot([trials.call(inputs), inputs]), sandbox)
        return sorted(changed), results | _numbered(Snapshot(module), sandbox)


def _numbered(snapshot: Snapshot, sandbox: Sandbox) -> dict[str, Hashable]:
    return {path: sandbox.number(leaf) for path, leaf in snapshot.leaves.items()}
