"""Each of these would abort or hang the process without its guard, so each gets its own."""

import json
import sys
import textwrap

import pytest

import wgvk
from tests.contexts import BASE, python

PRELUDE = """
import json, os, sys, numpy as np, wgpu, wgvk

context = wgvk.Context(**json.loads(sys.argv[1]))
weight = np.arange(35, dtype="f").reshape(7, 5)

def build(context):
    program = wgvk.Program()
    x = program.input("x", [program.symbol("rows", 3), 5])
    program.output(program.call("aten.relu", program.call("aten.linear", x, weight)))
    return wgvk.compile(program, context=context)

def check(model, rows=3, start=0):
    x = np.arange(start, start + 5 * rows, dtype="f").reshape(rows, 5) % 9
    assert (model(x) == x @ weight.T).all()

def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except wgvk.Error as error:
        return f"{type(error).__name__}: {error}"

model = build(context)
for _ in range(3):  # the next run is now encoded ahead
    check(model)
"""


@pytest.fixture(params=["cpu", "discrete"])
def passes(request):
    def run(code):
        settings = json.dumps(BASE | {"adapter_class": request.param})
        done = python(PRELUDE + textwrap.dedent(code) + "\nprint('end')", settings)
        assert (done.returncode, done.stdout) == (0, "end\n"), done.stderr

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_forked_child_is_told_to_spawn_and_exits_normally(passes):
    passes("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        tensor = wgvk.to_vulkan(weight, context=context)
        if os.fork() == 0:
            for call in (lambda: check(model), lambda: next(model.map([weight])), model.reset,
                         lambda: wgvk.from_vulkan(tensor), wgvk.Context):
                assert "spawn" in refusal(call)
            del model, tensor, context
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        check(model)
    """)


def test_destroying_what_is_in_use_waits_for_the_last_reference(passes):
    passes("""
        usage = "STORAGE|COPY_SRC|COPY_DST"
        buffer = context.device.create_buffer_with_data(data=np.resize(weight, 36), usage=usage)
        tensors = [wgvk.wrap_resource(buffer, [7, 5], context=context)]
        tensors += [wgvk.to_vulkan(weight, s, context=context) for s in wgvk.StorageType]
        for tensor in tensors:
            model(tensor)
        for exposed in (buffer, tensors[1].buffer, tensors[2].texture, context.device):
            exposed.destroy()
        for tensor in tensors:
            assert (wgvk.from_vulkan(model(tensor)) == weight @ weight.T).all()
    """)


def test_what_was_destroyed_before_it_was_wrapped_is_refused(passes):
    passes("""
        buffer = context.device.create_buffer(size=160, usage="STORAGE|COPY_SRC|COPY_DST")
        usage = "STORAGE_BINDING|COPY_SRC|COPY_DST"
        texture = context.device.create_texture(size=(5, 7, 1), format="rgba32float", usage=usage)
        for resource in (buffer, texture):
            resource.destroy()
            assert "destroyed" in refusal(wgvk.wrap_resource, resource, context=context)
        check(model)
    """)


def test_a_lost_device_is_an_error_and_a_new_one_works(passes):
    passes("""
        type(context.device).destroy(context.device)
        assert "is lost" in refusal(wgvk.to_vulkan, np.ones(99, "f"), context=context)
        assert "is lost" in refusal(build, context)
        check(build(wgvk.Context()))
    """)


INTERRUPTS = """
        import itertools, linecache

        def is_interrupted(line, call, *args):
            lines = itertools.count()

            def trace(frame, event, _):
                code = frame.f_code
                if "wgvk" not in frame.f_globals["__name__"] or code.co_name == "__del__":
                    return None
                # Python takes no signal between the end of a `with` block and its exit.
                text = linecache.getline(code.co_filename, frame.f_lineno)
                if event == "line" and " with " not in text and next(lines) == line:
                    raise KeyboardInterrupt
                return trace

            sys.settrace(trace)
            try:
                call(*args)
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)

        sys.unraisablehook = lambda _: None  # an interrupt while a generator is being dropped
"""


def test_ctrl_c_at_any_line_of_a_call(passes):
    passes(f"""{INTERRUPTS}
        for way in (model, lambda x: list(model.map([x, x]))[1]):
            for line in itertools.count():
                if not is_interrupted(line, check, way, 3, line):
                    break
                check(way, 3, line + 1)
                check(model, 3, line + 2)
            assert line > 100
    """)


@pytest.mark.slow
def test_ctrl_c_at_any_line_while_memory_grows(passes):
    passes(f"""{INTERRUPTS}
        for line in itertools.count():
            check(model, 3, line)  # these commands are kept, with the memory that they use
            if not is_interrupted(line, check, model, 4 + line):
                break
            check(model, 3, line + 1)
            check(model, 4 + line, 2)
        assert line > 100
    """)


def test_the_error_of_an_interrupted_call_goes_with_it(passes):
    passes(f"""{INTERRUPTS}
        program = wgvk.Program()
        program.output(program.call("aten.embedding", weight, program.input("i", [1], "int32")))
        lookup = wgvk.compile(program, context=context)
        for line in itertools.count():
            if not is_interrupted(line, refusal, lookup, np.int32([9])):
                break
            assert (lookup(np.int32([2])) == weight[2]).all(), line
        assert line > 100
    """)


@pytest.mark.parametrize("length", [100_000, 1])
def test_reset_after_the_file_was_overwritten(passes, length, tmp_path):
    passes(f"""
        def save(name, first):
            program = wgvk.Program()
            state = program.state(first)
            program.update(state, program.call("aten.neg", state))
            program.output(program.call("aten.amax", state))
            wgvk.compile(program).save(name)

        os.chdir({str(tmp_path)!r})
        save("a.wgvk", np.full(100_000, 5, "f")), save("b.wgvk", np.full({length}, 900, "f"))
        loaded = wgvk.load("a.wgvk", context=context)
        open("a.wgvk", "wb").write(open("b.wgvk", "rb").read())
        if sys.platform == "win32":  # where the model has its own copy of the file
            loaded.reset()
        else:
            assert "has changed" in refusal(loaded.reset)
        assert loaded() == 5
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_an_allocation_that_fails(passes):
    if "llvmpipe (LLVM 15" not in wgvk.get_context().name:
        pytest.skip("a GPU's memory has no such cap, and Mesa 26's lavapipe crashes under it")
    passes("""
        import resource
        x = np.zeros((6_000_000, 5), "f")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for spare in (50, 200, 330):
            resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))
            message = refusal(model, x)
            assert message is None and spare > 200 or "OutOfMemoryError" in message, message
            check(model)
            check(model, 8)
    """)


@pytest.mark.parametrize("context", ["wgvk.Context(device=device)", "None"])
def test_compiling_after_wgpu_has_opened_all_its_back_ends(context, torch):
    done = python(f"""
        import wgpu
        device = wgpu.gpu.request_adapter_sync().request_device_sync()
        import torch, wgvk, torchvision
        model = wgvk.compile(torch.nn.ReLU(), (torch.ones(2),), context={context})
        print(model(torch.tensor([-1.0, 2.0])).tolist())
    """)
    assert done.stdout == "[0.0, 2.0]\n", done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="no timer signals")
def test_a_signal_never_leaves_a_lock_held(passes):
    passes("""
        import signal
        from wgvk.locks import Lock

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(300):
            lock = Lock()
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 1e-6)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                assert repr(lock).startswith("<unlocked")
    """)


LONG_MODEL = """
        program = wgvk.Program()
        y = program.input("x", [400_000, 2])
        for at in range(20):  # enough for the other threads to copy and to encode
            y = program.call("aten.cumsum", y, 1) if at < 2 else program.call("aten.sort", y, 1)[0]
        program.output(y)
        x, want = np.ones((400_000, 2), "f"), np.float32([1, 3])
"""


@pytest.mark.slow
def test_calls_go_on_after_the_main_thread_has_ended():
    code = f"""if True: {LONG_MODEL}
        import atexit, threading

        def call():
            model = wgvk.compile(program)
            print(all((model(x) == want).all() for _ in range(3)))

        atexit.register(call)
        threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()
    """
    done = python(PRELUDE + code, json.dumps(BASE))
    assert (done.returncode, done.stdout) == (0, "True\nTrue\n"), done.stderr


@pytest.mark.slow
def test_a_signal_never_leaves_the_workers_stuck(passes):
    passes("""
        import signal
        from wgvk.gpu.workers import workers

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + attempt * 1e-7)
                while True:
                    workers().submit(abs, -1).result()
            except KeyboardInterrupt:
                assert workers().submit(abs, -attempt).result() == attempt
    """)
