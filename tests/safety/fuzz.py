"""Loads and runs mutations of a model's file: python -m tests.safety.fuzz COUNT FILE...

Each must give a `wgvk.Error` or a model, within a cap on time and memory, and none of its text may
reach a shader, a path that is opened, or code that is run. A .wgvk file is changed inside its JSON
and given a right checksum.
"""

import json
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

import wgvk
from wgvk.gpu.pipelines import Pipeline
from wgvk.model import archive
from wgvk.model.signature import made_up_arguments

SECONDS, BYTES, MARK = 20, 3 << 30, "zqzq"
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 255, 4096, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**62]
NONSENSE = [
    *NUMBERS,
    None,
    True,
    0.5,
    1e300,
    [],
    [[]],
    {},
    MARK,
    f"{{{{ {MARK} }}}}",
    "/etc/" + MARK,
]


def mutated_bytes(path, rng):
    data = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 5])):
        # The tables come before the weights.
        at, kind = rng.randrange(min(len(data), rng.choice([1 << 12, 1 << 15])) - 8), rng.random()
        if kind < 0.4:
            data[at] = rng.randrange(256)
        elif kind < 0.9:
            at -= at % 4
            data[at : at + 4] = (rng.choice(NUMBERS) % 2**32).to_bytes(4, "little")
        elif word := re.compile(b"[a-z_]{4}").search(data, at):
            data[word.start() : word.end()] = MARK.encode()
    return data


def places(tree):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def mutated_json(path, rng):
    with safetensors.safe_open(path, "numpy") as file:
        header, arrays = file.metadata(), safetensors.numpy.load_file(path)
    model = json.loads(header["model"])
    (holder, key), (other, its_key) = rng.sample(list(places(model)), 2)
    kind = rng.random()
    if kind < 0.1:
        del holder[key]
    elif kind < 0.3:
        holder[key] = json.loads(json.dumps(other[its_key]))
    else:
        holder[key] = rng.choice(NUMBERS if type(holder[key]) is int and kind < 0.8 else NONSENSE)
    text = json.dumps(model)
    if kind > 0.97:  # a name is changed wherever it stands
        text = text.replace(rng.choice(re.findall(r'"\w+"', text)), f'"{MARK}"')
    header |= {"model": text, "crc32": archive._checksum(text, arrays)}
    return safetensors.numpy.save(arrays, header)


def outcome(path, context, as_exported):
    try:
        model = wgvk.load(path, as_exported=as_exported, context=context)
    except wgvk.Error:
        return "refused"
    with model:
        if sum(allocation.nbytes for allocation in model.graph.allocations) > 1 << 26:
            return "loaded"
        try:
            model(**made_up_arguments(model.program))
        except wgvk.Error:
            return "loaded"
    return "ran"


def main(count, *names):
    context, compile_shader, leaks = wgvk.Context(), Pipeline.__init__, []

    def watch(self, device, shader, name):
        leaks.extend(re.findall(f".*{MARK}.*", shader.source))
        compile_shader(self, device, shader, name)

    def audit(event, args):
        if event in ("open", "exec", "compile", "import", "os.system", "subprocess.Popen"):
            leaks.extend(re.findall(f".*{MARK}.*", str(args[0])))

    Pipeline.__init__ = watch
    sys.addaudithook(audit)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    np.seterr(all="ignore")
    for source in map(Path, names):
        outcomes, is_pte = Counter(), source.suffix == ".pte"
        for seed in range(int(count)):
            print(f"\r{source.name} {seed}", end="", file=sys.stderr)
            data = (mutated_bytes if is_pte else mutated_json)(source, random.Random(seed))
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, source.name)).write_bytes(data)
                signal.alarm(SECONDS)  # which ends the process
                outcomes[outcome(path, context, is_pte and seed % 3 == 0)] += 1
            assert not leaks, leaks
        print(json.dumps(outcomes), flush=True)


def check_mutations(path, count=300):
    command = [sys.executable, "-m", __name__, str(count), str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    assert outcomes["refused"] > 20 and outcomes["ran"] > 5


if __name__ == "__main__":
    main(*sys.argv[1:])
