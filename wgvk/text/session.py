"""Session: the cache of some sequences, and the loop that extends them on the GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import numpy as np

from wgvk.compiler.program import Program, Value
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.decoder.program import Job, Kind
from wgvk.gpu.context import Context
from wgvk.layout.dtypes import Array, ScalarType
from wgvk.locks import Lock
from wgvk.model.runner import Runner
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.copy import copy_
from wgvk.text.sampling import LAST_DRAWN, with_sampling
from wgvk.text.sources import Source
from wgvk.trees import leaves, map_leaves

_STEPS_AHEAD = 3  # that are queued while the host waits for the first of them


class Session:
    """Runs `batch` sequences of up to `length` tokens. Sessions can share their `weights`.

    Loops may take turns at one session: one that finds the cache changed computes its own again.
    """

    def __init__(
        self, source: Source, batch: int, length: int, context: Context, weights: Prepacked
    ) -> None:
        self.batch, self.length, self._source = batch, length, source
        self._memory = WeightsAndState(context, weights, keeps_schedules=True)
        self._write, self._chunk = source.programs(batch, length), max(source.chunk // batch, 1)
        self._seen = np.zeros((batch, source.vocabulary), bool)
        self._programs: dict[Job, Program] = {}
        self._runners: dict[tuple[int, bool], Runner] = {}
        self._lock, self._user = Lock(), object()
        # The first sequence's tokens that are in the cache, and whether as those of a long one.
        self._cached: list[int] = []
        self._is_long = False
        self._runner("step", samples=True)

    def logits(self, ids: Sequence[int]) -> Array:
        """A row for each id."""
        with self._lock:
            self._take_over(object(), [], self._needs_long(len(ids)))
            result, start = np.empty((len(ids), self._source.vocabulary), np.float32), 0
            chunk = self._chunk
            while start < len(ids):
                part = np.array([ids[start : start + chunk]])
                finish = self._start("logits" if part.size > 1 else "step", part, np.array([start]))
                rows = next(leaves(finish(), np.ndarray)).reshape(-1, result.shape[1])
                if len(rows) < part.size:  # the model gives only its last token's
                    chunk = 1
                else:
                    result[start : start + len(rows)], start = rows, start + len(rows)
            self._cached = list(ids)
            return result

    def extend(self, prompts: Sequence[Sequence[int]], settings: Array) -> Iterator[list[int]]:
        """Yields the next token of each sequence, once for each step of `settings`."""
        sequences, me = [list(prompt) for prompt in prompts], object()
        lasts, running = np.array([len(x) - 1 for x in prompts]), deque[Callable[[], Array]]()
        for step in range(len(settings)):
            with self._lock:
                is_long = self._needs_long(int(lasts.max()) + step + 1)
                if self._user is not me or is_long != self._is_long:
                    running.clear()
                    self._fill_cache(me, sequences, is_long, has_penalty=settings[0, 0, -1] != 1)
                    ids = np.array([sequence[-1:] for sequence in sequences])
                for ahead in range(step + len(running), min(step + _STEPS_AHEAD, len(settings))):
                    running.append(self._start("step", ids, lasts + ahead, settings[ahead]))
                    ids = np.full_like(ids, LAST_DRAWN)
                tokens: list[int] = running.popleft()().tolist()
                self._cached.append(sequences[0][-1])
            for sequence, token in zip(sequences, tokens, strict=True):
                sequence.append(token)
            yield tokens

    def _needs_long(self, length: int) -> bool:
        return self._source.long_after is not None and bool(length > self._source.long_after)

    def _take_over(self, user: object, ids: Sequence[int], is_long: bool) -> None:
        """Keeps of the cache what `ids` begin with."""
        pairs = zip(self._cached if is_long == self._is_long else (), ids, strict=False)
        kept = takewhile(lambda pair: pair[0] == pair[1], pairs)
        self._cached = [token for _, token in kept]
        self._user, self._is_long = user, is_long

    def _fill_cache(
        self, user: object, sequences: Sequence[list[int]], is_long: bool, has_penalty: bool
    ) -> None:
        """With all but the last token of each sequence. Later steps overwrite the padding."""
        self._take_over(user, sequences[0][:-1] if self.batch == 1 else [], is_long)
        ids = np.zeros((self.batch, min(max(map(len, sequences)), self.length)), np.int64)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence)] = sequence[: len(row)]
        for start in range(len(self._cached), ids.shape[1] - 1, self._chunk):
            part, starts = ids[:, :-1][:, start : start + self._chunk], np.full(self.batch, start)
            if part.shape[1] > 1 and self._program("prompt") is not self._program("step"):
                self._start("prompt", part, starts)()
            else:
                self._start("step", part, starts, np.ones((self.batch, 6), np.float32))()
            self._cached += part[0].tolist()
        if has_penalty:
            seen = np.zeros_like(self._seen)
            for number, sequence in enumerate(sequences):
                seen[number, sequence] = True
            copy_(self._memory.state(self._seen, ScalarType.Bool), seen)

    def _start(
        self, kind: Kind, ids: Array, starts: Array, *settings: Array
    ) -> Callable[[], Array]:
        """Submits a run. A sequence that has reached the end of the cache stays there."""
        runner = self._runner(kind, samples=bool(settings))
        declared_ids, declared = runner.program.inputs[:2]
        positions = np.minimum(starts[:, None] + np.arange(ids.shape[1]), self.length - 1)
        if len(declared.sizes) == 1:
            positions = positions[0, : 1 if declared.sizes == (1,) else None]
        inputs = ids.astype(declared_ids.dtype.numpy), positions.astype(declared.dtype.numpy)
        given = iter([*inputs, *settings])
        return runner.start((), map_leaves(lambda _: next(given), runner.program.parameters, Value))

    def _program(self, kind: Kind) -> Program:
        job = Job(kind, self.batch, self._chunk, self._is_long)
        if job not in self._programs:
            self._programs[job] = self._write(job)
        return self._programs[job]

    def _runner(self, kind: Kind, samples: bool) -> Runner:
        program = self._program(kind)
        if (key := (id(program), samples)) not in self._runners:
            program = with_sampling(program, self._seen) if samples else program
            self._runners[key] = Runner(program, self._memory)
        return self._runners[key]
