"""Opens a model's file, whichever kind it is."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from wgvk.compiler.passes import optimise
from wgvk.compiler.passes.dead_code import remove_dead_code
from wgvk.compiler.program import Program
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import ArgumentError, FileError
from wgvk.files import FilePath, blaming, name_of, open_model_file
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.workers import workers
from wgvk.model import archive
from wgvk.model.bundle import Bundle
from wgvk.model.model import Model
from wgvk.pte.container import Container, is_ptd, is_pte
from wgvk.pte.idioms import restore_idioms
from wgvk.pte.method import import_method

_OTHER_KINDS = {
    b"PK": "it is a zip archive, as torch.save and torch.export.save write; use wgvk.compile",
    b"GGUF": "it is a GGUF file; open it with wgvk.LanguageModel, or `wgvk chat`",
}


def load(
    path: FilePath,
    method: str = "forward",
    data: FilePath | Sequence[FilePath] | None = None,
    as_exported: bool = False,
    *,
    context: Context | None = None,
) -> Model:
    """Loads an ExecuTorch .pte file, or a .wgvk file from `Model.save`. Neither needs torch.

    Args:
        method: The method that calling the model runs. `Model.methods` has them all.
        data: The .ptd file or files that hold a .pte file's weights.
        as_exported: Runs a .pte file's operators one by one, in its storages and layouts.
    """
    opening = workers().submit(context_or_default, context)  # the driver takes a while
    file = ModelFile(path, data, as_exported)
    context = opening.result()

    def build(name: str) -> Program:
        program = file.builders[name]()
        if as_exported:
            program.precision = None
            return remove_dead_code(program)
        if file.container:
            return optimise(
                restore_idioms(program), context, program.precision, keeps_schedules=True
            )
        return program

    builders = {name: partial(build, name) for name in file.builders}
    return Model(
        Bundle(builders, WeightsAndState(context, keeps_schedules=True), file.blame), method
    )


class ModelFile:
    """A file's methods as Programs, which takes no GPU. `container` is None for a .wgvk file.

    An `as_exported` of None means true for a .pte file.
    """

    def __init__(
        self, path: FilePath, data: FilePath | Sequence[FilePath] | None, as_exported: bool | None
    ) -> None:
        self.name, self.container = name_of(path), None
        paths = (
            [] if data is None else [data] if isinstance(data, str | os.PathLike) else list(data)
        )
        raw = open_model_file(path)
        with self.blame():
            if is_pte(raw):
                self.container = container = Container(raw, paths)
                self.builders: archive.Builders = {
                    name: partial(import_method, container, name, as_exported is not False)
                    for name in container.methods
                }
            elif is_ptd(raw):
                raise FileError("it is a .ptd file of weights; pass it as data=, with its .pte")
            elif not archive.is_archive(raw):
                start = raw[:32].tobytes()
                known = (text for magic, text in _OTHER_KINDS.items() if start.startswith(magic))
                raise FileError(next(known, "it is neither a .pte nor a .wgvk file"))
            elif paths or as_exported:
                raise ArgumentError("data= and as_exported are only for .pte files")
            else:
                self.builders = archive.read(path, raw)

    def blame(self) -> AbstractContextManager[None]:
        """Names the file in errors."""
        return blaming(self.name)
