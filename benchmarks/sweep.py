"""Compiles tiny timm and transformers models: python -m benchmarks.sweep [--share F] [NAMES]

Each architecture gets random weights, and a process of its own with a time limit. Of those that
torch.export takes, it reports which wgvk compiles whole, and whether the results are PyTorch's.
"""

import argparse
import multiprocessing
import os
import random
import re
import time
import warnings
from collections import Counter, defaultdict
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
    return tuple(dict.fromkeys(re.sub(r"\[[^]]*]|\b[a-z]?\d+\b", "_", x)[:140] for x in causes))


def _in_child(name, pipe):
    with open(os.devnull, "w") as sink, warnings.catch_warnings(action="ignore"), torch.no_grad():
        for stream in (1, 2):  # export prints whole graphs when it fails
            os.dup2(sink.fileno(), stream)
        torch.set_num_threads(1)
        try:
            examine(name, pipe.send)
        except Exception as error:
            pipe.send(causes_of(error))


def outcome_of(name, seconds):
    """Examines an architecture in a fork, which saves the imports. This process avoids Vulkan."""
    processes = multiprocessing.get_context("fork")
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_in_child, args=(name, sender))
    child.start()
    sender.close()
    outcome, deadline = Outcome(NOT_BUILT), time.monotonic() + seconds
    try:
        while not outcome.causes and outcome.verdict != MATCHES:
            if not receiver.poll(max(deadline - time.monotonic(), 0)):
                return _cut_short(outcome, "ran out of time")
            message = receiver.recv()
            outcome = message if isinstance(message, Outcome) else outcome._replace(causes=message)
        return outcome
    except EOFError:
        return _cut_short(outcome, "its process died")
    finally:
        child.kill()
        child.join()


def _cut_short(outcome, cause):
    """Once a model is built, a hang or an abort counts against wgvk."""
    return Outcome(NOT_BUILT if outcome.verdict == NOT_BUILT else FAILED, (cause,))


def choose(patterns=(), share=1.0, seed=0):
    """A seeded share of the architectures whose names contain any of the patterns."""
    names = [x for x in tiny_models.names() if any(part in x for part in patterns or [""])]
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
    parser.add_argument("names", nargs="*", help="parts of names such as transformers/mixtral")
    parser.add_argument("--share", type=float, default=1.0, help="how much of them to run")
    parser.add_argument("--seed", type=int, default=0, help="which share")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each")
    arguments = parser.parse_args()
    if not 0 < arguments.share <= 1:
        parser.error("--share must be above 0 and at most 1")
    if not (names := choose(arguments.names, arguments.share, arguments.seed)):
        parser.error(f"no architecture's name contains {' or '.join(arguments.names)}")
    outcomes = {}
    for name in names:
        verdict, causes = outcomes[name] = outcome_of(name, arguments.seconds)
        print(f"{name:48} {verdict:13}{'; '.join(causes)}", flush=True)
    print(f"\n{summary(outcomes)}")


if __name__ == "__main__":
    main()
