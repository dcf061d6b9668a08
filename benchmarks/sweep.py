"""Compiles tiny timm and transformers models: python -m benchmarks.sweep [--jobs N] [NAMES]

Each architecture gets random weights and a time limit. Of those that torch.export takes, it reports
which wgvk compiles whole, and whether the results are PyTorch's.
"""

import argparse
import gc
import math
import multiprocessing
import os
import random
import re
import time
import warnings
from collections import Counter, defaultdict, deque
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import wgvk
import wgvk.fx.export
from benchmarks import tiny_models
from wgvk.accuracy import relative_error

TOLERANCE = 1e-3  # of the worst element: random weights amplify rounding more than trained ones do
MATCHES, DIFFERS, REFUSED, FAILED = EXPORTED = ("matches", "differs", "refused", "failed")
NOT_BUILT, NOT_EXPORTED = "not built", "not exported"
_MOST_FOR_A_WORKER = 25


class Outcome(NamedTuple):
    verdict: str
    causes: tuple[str, ...] = ()


def examine(name, report):
    """Reports, before each step, what it would mean for that step to be the last."""
    report(Outcome(NOT_BUILT))
    torch.manual_seed(0)
    module, inputs, want = tiny_models.build(name)
    report(Outcome(NOT_EXPORTED))
    try:
        # This exports too, so PyTorch need only be asked on its own after a failure.
        model = wgvk.compile(module, kwargs=inputs)
    except Exception as error:
        torch.export.export(module, (), inputs, strict=False)
        is_refusal = isinstance(error, wgvk.Error)
        return report(Outcome(REFUSED if is_refusal else FAILED, causes_of(error)))
    report(Outcome(FAILED))
    pairs = zip(tensors_in(model(**inputs)), tensors_in(want), strict=True)
    error = max(relative_error(ours.numpy(), theirs.numpy()) for ours, theirs in pairs)
    report(Outcome(MATCHES) if error <= TOLERANCE else Outcome(DIFFERS, (f"by {error:.0e}",)))


def tensors_in(result):
    return [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


def causes_of(error):
    """What an error complains of, without the sizes and names that differ from model to model."""
    first, *lines = str(error).strip().splitlines() or [""]
    listed = [x.strip() for x in lines if re.match(r"  \S", x)] if first.endswith("uses:") else []
    causes = listed or [f"{type(error).__name__}: {first}"]
    return tuple(dict.fromkeys(re.sub(r"\[[^]]*]|\b[a-z]?\d+\b", "_", x)[:200] for x in causes))


def _serve(pipe):
    with open(os.devnull, "w") as sink:
        for stream in (1, 2):  # export prints whole graphs when it fails
            os.dup2(sink.fileno(), stream)
    gc.freeze()  # or each collection would walk, and so copy, all of the libraries
    gc.set_threshold(200_000)
    while True:
        name = pipe.recv()
        try:
            examine(name, pipe.send)
        except Exception as error:
            pipe.send(causes_of(error))


class Worker:
    """A fork that examines one architecture after another, so that its caches serve them all."""

    def __init__(self):
        processes = multiprocessing.get_context("fork")
        self._pipe, other_end = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(other_end,))
        self._process.start()
        other_end.close()
        self.fileno, self.count = self._pipe.fileno, 0

    def begin(self, name):
        self.name, self.outcome, self.began = name, Outcome(NOT_BUILT), time.monotonic()
        self.count += 1
        self._pipe.send(name)

    def is_done(self, seconds):
        """Takes in the reports that have come."""
        try:
            while self._pipe.poll():
                news = self._pipe.recv()
                is_step = isinstance(news, Outcome)
                self.outcome = news if is_step else self.outcome._replace(causes=news)
                if self.outcome.causes or self.outcome.verdict == MATCHES:
                    return True
        except (EOFError, ConnectionError):
            return self._cut_short("its process died")
        return time.monotonic() - self.began >= seconds and self._cut_short("ran out of time")

    def _cut_short(self, cause):
        """Once a model is built, a hang or an abort counts against wgvk."""
        self.outcome = Outcome(NOT_BUILT if self.outcome.verdict == NOT_BUILT else FAILED, (cause,))
        self.stop()
        return True

    def can_go_on(self):
        """A failed trace may leave PyTorch's globals astray, and the caches only grow."""
        is_sound = self.outcome.verdict in (MATCHES, NOT_BUILT) and self._process.is_alive()
        return is_sound and self.count < _MOST_FOR_A_WORKER

    def stop(self):
        self._process.kill()
        self._process.join()


def _warm_up():
    """Makes, once for all forks, the imports that a first trace makes. It must avoid Vulkan."""
    warnings.simplefilter("ignore")
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe's kernels run once; compile them fast
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    module, inputs, _ = tiny_models.build("transformers/bert")
    wgvk.fx.export.import_module(module, (), inputs, None, keeps_float64=True)


def sweep(names, seconds, jobs=1, end=math.inf):
    """Yields each name with its Outcome and the seconds that it took, until the time `end`."""
    _warm_up()
    waiting, busy, idle = deque(names), [], []
    try:
        while (waiting or busy) and time.monotonic() < end:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else Worker())
                busy[-1].begin(waiting.popleft())
            wait(busy, min(seconds, 1))
            for worker in [x for x in busy if x.is_done(seconds)]:
                busy.remove(worker)
                idle.append(worker)
                yield worker.name, worker.outcome, time.monotonic() - worker.began
                if not worker.can_go_on():
                    idle.pop().stop()
    finally:
        for worker in busy + idle:
            worker.stop()


def choose(patterns=(), share=1.0, seed=0):
    """A seeded share, shuffled, of the architectures whose names contain any of the patterns."""
    names = [x for x in tiny_models.names() if any(re.search(p, x) for p in patterns or [""])]
    return random.Random(seed).sample(names, max(round(share * len(names)), min(len(names), 1)))


def summary(outcomes):
    """The counts for each library, and then what stands in the way, the commonest first."""
    lines, blocked = [], defaultdict(list)
    for library in sorted({name.partition("/")[0] for name in outcomes}):
        counts = Counter(x.verdict for name, x in outcomes.items() if name.startswith(library))
        exported = sum(counts[verdict] for verdict in EXPORTED)
        others = [f"{n} {verdict}" for verdict, n in sorted(counts.items()) if verdict != MATCHES]
        lines.append("; ".join([f"{library}: {counts[MATCHES]} of {exported} match", *others]))
    for name, (verdict, causes) in sorted(outcomes.items()):
        for cause in causes if verdict in EXPORTED else ():
            blocked[f"{verdict}: {cause}"].append(name)
    for cause, names in sorted(blocked.items(), key=lambda item: -len(item[1])):
        lines += [f"{len(names):4} {cause}", f"       {', '.join(names)}"]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns such as timm/ or /mixtral$")
    parser.add_argument("--share", type=float, default=1.0, help="how much of them to run")
    parser.add_argument("--seed", type=int, default=0, help="which share")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--minutes", type=float, default=math.inf, help="when to stop and sum up")
    arguments = parser.parse_args()
    end = time.monotonic() + 60 * arguments.minutes
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not 0 < arguments.share <= 1:
        parser.error("--share must be above 0 and at most 1")
    if not (names := choose(arguments.names, arguments.share, arguments.seed)):
        parser.error(f"no architecture's name contains {' or '.join(arguments.names)}")
    outcomes = {}
    for name, outcome, seconds in sweep(names, arguments.seconds, arguments.jobs, end):
        verdict, causes = outcomes[name] = outcome
        print(f"{name:48} {seconds:5.1f} s  {verdict:13}{'; '.join(causes)}", flush=True)
    print(f"\n{len(outcomes)} of {len(names)} architectures, with torch {torch.__version__}")
    print(summary(outcomes))


if __name__ == "__main__":
    main()
