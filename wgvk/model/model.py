"""Model: a compiled Program that is called like the module that it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from wgvk.compiler.program import Program
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.files import FilePath
from wgvk.gpu.context import Context, get_context
from wgvk.graph.graph import ComputeGraph
from wgvk.layout.dtypes import Array
from wgvk.model import archive
from wgvk.model.bundle import Bundle
from wgvk.model.profile import Profile, profile
from wgvk.model.signature import made_up_arguments
from wgvk.model.stream import stream

Rebuild = Callable[[Any], Any]


class Model:
    """A model on the GPU, from `wgvk.compile` or `wgvk.load`. Any number of threads may call it.

    It can be pickled, with its current state. The copy runs on its process's default context.

    Attributes:
        method: The name of the method that a call runs.
    """

    def __init__(self, bundle: Bundle, method: str, rebuild: Rebuild | None = None) -> None:
        self.method, self._bundle, self._rebuild = method, bundle, rebuild
        self._described = f"({bundle.runner(method).signature}) -> {self.program.result}"

    @classmethod
    def of(cls, program: Program, context: Context, rebuild: Rebuild | None = None) -> Model:
        """A model whose only method is a Program that has been through the passes."""
        return cls(
            Bundle({"forward": lambda: program}, WeightsAndState(context)), "forward", rebuild
        )

    def __repr__(self) -> str:
        return f"<wgvk.Model {self._described}>"

    @property
    def program(self) -> Program:
        """The Program, after the passes."""
        return self._bundle.program(self.method)

    @property
    def precision(self) -> str | None:
        """The precision that it was compiled for."""
        return self.program.precision

    @property
    def graph(self) -> ComputeGraph:
        """A ComputeGraph with its kernels, weights and states, built on first use."""
        with self._bundle.lock:
            return self._bundle.runner(self.method).graph

    @property
    def context(self) -> Context:
        """The context that it runs on."""
        return self._bundle.memory.context

    @property
    def methods(self) -> Mapping[str, Model]:
        """A Model for each method, by name. They share weights and state."""
        return _Methods(self, self._bundle)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. It returns new vTensors if given any, else torch tensors, else arrays.

        With `out=`, which holds a tensor for each result, it fills and returns those instead.
        """
        result = self._bundle.start(self.method, args, kwargs)()
        return self._rebuild(result) if self._rebuild else result

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the result for each batch, moving one's data while the GPU runs another.

        A batch is a tuple or list of arguments, a dict of them by name, or the only argument.
        The iterator may be endless. It is read one batch ahead of the results, unless calls change
        a state or an input.
        """
        results = stream(self._bundle, self.method, batches)
        return map(self._rebuild, results) if self._rebuild else results

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times a call and each of its kernels, by default on made-up inputs. State is kept."""
        with self._bundle.lock:
            runner, memory = self._bundle.runner(self.method), self._bundle.memory
            if not (args or kwargs):
                kwargs = made_up_arguments(runner.program)
            states = memory.snapshot([runner.program])
            try:
                return profile(runner, args, kwargs)
            finally:
                memory.restore([runner.program], states)

    def reset(self) -> None:
        """Puts the buffers that calls change back to their first contents."""
        with self._bundle.lock:
            self._bundle.memory.reset()

    def save(self, path: FilePath) -> None:
        """Writes a .wgvk file for any adapter, with all methods as they are after `reset`."""
        with self._bundle.lock:
            archive.save(self._programs(), path)

    def close(self) -> None:
        """Frees the memory of all methods now. Dropping the last reference does the same."""
        self._bundle.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._bundle.lock:
            programs = self._programs()
            states = self._bundle.memory.snapshot(programs.values())
            return _unpickle, (*archive.encode(programs), states, self.method, self._rebuild)

    def _programs(self) -> dict[str, Program]:
        return {name: self._bundle.program(name) for name in self._bundle.names}


def _unpickle(
    text: str, arrays: dict[str, Array], states: list[Array], method: str, rebuild: Rebuild | None
) -> Model:
    bundle = Bundle(archive.decode(text, arrays), WeightsAndState(get_context()))
    bundle.memory.restore(map(bundle.program, bundle.names), states)
    return Model(bundle, method, rebuild)


class _Methods(Mapping[str, Model]):
    def __init__(self, model: Model, bundle: Bundle) -> None:
        self._model, self._bundle = model, bundle

    def __repr__(self) -> str:
        return f"<methods {self._bundle.names}>"

    def __getitem__(self, name: str) -> Model:
        return self._model if name == self._model.method else Model(self._bundle, name)

    def __contains__(self, name: object) -> bool:
        return name in self._bundle.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._bundle.names)

    def __len__(self) -> int:
        return len(self._bundle.names)
