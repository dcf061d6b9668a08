"""`wgvk run`, `inspect`, `profile` and `tune`."""

import collections
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import wgvk
from tests.contexts import needs_links
from tests.raw import normal
from wgvk.cli.main import main
from wgvk.self_test.cases import Case

X, IDS, WEIGHT = normal(3, 5), np.int64([2, 0]), normal(4, 5)
Y = X @ WEIGHT.T
ODD = 'a "b"\\\x1b[2J'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = wgvk.Program()
    x, ids = (
        program.input("x", [program.symbol("rows", 3, 1, 9), 5]),
        program.input("file", [2], "int64"),
    )
    y = program.call("aten.linear", x, WEIGHT)
    program.output({"y": y, ODD: program.call("aten.embedding", WEIGHT, ids)})
    wgvk.compile(program).save("model.wgvk")
    np.save("x.npy", np.asfortranarray(X).astype(">f4", order="K"))
    np.save("ids.npy", IDS)


@pytest.fixture
def wgvk_command(capsys):
    def run(arguments):
        status, printed = main(arguments.split()), capsys.readouterr()
        assert "\x1b" not in printed.out + printed.err
        return status, printed.out + printed.err

    return run


def test_run_takes_inputs_in_order_or_by_name(wgvk_command):
    np.savez("named.npz", x=X)
    np.savez("ordered.npz", X, IDS)
    np.savez("swapped.npz", arr_1=IDS, arr_0=X, spare=Y)
    for inputs in ("x.npy -v ids.npy", "ids.npy named.npz", "ordered.npz", "swapped.npz"):
        assert wgvk_command(f"run model.wgvk -o out.npz {inputs}")[0] == 0
        with np.load("out.npz") as file:
            saved = dict(file)
        assert (
            np.allclose(saved["y"], Y, atol=1e-5)
            and (saved[ODD.replace(os.sep, "/")] == WEIGHT[IDS]).all()
        )
    assert wgvk_command("run model.wgvk ordered.npz --expect out.npz")[0] == 0


@pytest.mark.parametrize(
    ("expected", "options", "status"),
    [
        (Y.astype(float), "", 0),
        (Y + 0.01, "", 1),
        (Y + 0.01, "--atol 0.02", 0),
        (Y * 1.01, "--rtol 0.02", 0),
        (np.where(Y > 0, Y, np.nan), "--atol 1e9", 1),
        (Y[:1], "", 1),
    ],
)
def test_expect_sets_the_exit_status(wgvk_command, expected, options, status):
    np.savez("ref.npz", expected, WEIGHT[IDS])
    got, printed = wgvk_command(f"run model.wgvk x.npy ids.npy --expect ref.npz --json {options}")
    assert got == status and json.loads(printed, parse_constant=pytest.fail)["matches"] == (
        not status
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run model.wgvk x.npy", "inputs are ['x', 'file'], and the files have 1 without a name"),
        ("run model.wgvk ids.npy x.npy", "x must be float32, not int64"),
        ("run model.wgvk x.npy wrong.npz", "the files have 'z', 1 without"),
        ("run model.wgvk x.npy ids.npy --expect wrong.npz", "the files have 'z'"),
        ("run model.wgvk x.npy ids.npy --expect=", "No such file"),
        ("run model.wgvk x.npy ids.npy -o=", "is no file"),
        ("run model.wgvk x.npy ids.npy --expect weights.pt", "other things than arrays"),
        ("tune model.wgvk --candidates 0", "at least one"),
        ("inspect model.wgvk --method decode", "only the methods"),
        ("inspect model.wgvk --dot --json", "exclude each other"),
        ("run model.wgvk x.npy absent.npy", "absent.npy"),
        ("run model.wgvk x.npy objects.npy", "pickled objects"),
        ("run model.wgvk x.npy cut.npy", "cannot read 'cut.npy'"),
        ("run model.wgvk x.npy ids.npy -o model.wgvk", "is also read"),
        ("run model.wgvk x.npy ids.npy -o out.npy", "use .npz"),
        ("run model.wgvk x.npy ids.npy -o absent/out.npz", "absent/out.npz"),
        ("run model.wgvk x.npy ids.npy --expect x.npy", "outputs are"),
        ("run model.wgvk --method decode", "no method 'decode'"),
        ("inspect x.npy", "neither a .pte nor"),
        ("inspect model.wgvk --dot --method decode", "only the methods ['forward']"),
    ],
)
def test_mistakes_get_one_line(wgvk_command, arguments, complaint):
    np.savez("wrong.npz", z=X)
    with zipfile.ZipFile("weights.pt", "w") as file:  # as torch.save writes it
        file.writestr("weights/data.pkl", pickle.dumps({}))
    np.save("objects.npy", np.array([{}]))
    np.save("cut.npy", IDS)
    os.truncate("cut.npy", 135)
    status, printed = wgvk_command(arguments)
    assert status == 1 and complaint in printed and printed.count("\n") == 1


def test_a_lone_array_of_floats_suits_a_bfloat16_input(wgvk_command, torch):
    from tests.support import Function, randn

    x = torch.cat([randn(99), torch.tensor([torch.nan, -torch.inf, 1 + 2**-8, 3.4e38])])
    wgvk.compile(Function(torch.Tensor.float), (x.bfloat16(),)).save("widen.wgvk")
    np.savez("any.npz", whatever=x)
    assert wgvk_command("run widen.wgvk any.npz -o OUT.NPY")[0] == 0
    np.testing.assert_array_equal(np.load("OUT.NPY"), x.bfloat16().float())


def test_a_profile_names_the_layer(torch):
    if "timestamp-query" not in wgvk.get_context().traits.features:
        pytest.skip("the adapter has no timestamps")
    module = torch.nn.Sequential(collections.OrderedDict(head=torch.nn.Linear(5, 4)))
    kernel = wgvk.compile(module, (X,)).profile(X).kernels[-1]
    assert kernel.source.endswith("(in head)") and kernel.results == "float32[3, 4]"


def test_profile_and_tune(wgvk_command, monkeypatch):
    if "timestamp-query" not in wgvk.get_context().traits.features:
        pytest.skip("the adapter has no timestamps")
    status, printed = wgvk_command("profile model.wgvk x.npy ids.npy --json --trace trace.json")
    kernels = json.loads(printed)["kernels"]
    assert status == 0 and max(kernel["flops"] for kernel in kernels) == 2 * 3 * 4 * 5
    with open("trace.json") as file:
        assert [e["name"] for e in json.load(file)["traceEvents"]] == [k["kernel"] for k in kernels]
    assert "GFLOP/s" in wgvk_command("profile model.wgvk")[1]
    monkeypatch.setenv("WGVK_CACHE", "cache")
    assert os.path.exists(
        json.loads(wgvk_command("tune model.wgvk --candidates 2 --json")[1])["file"]
    )


def test_inspect_a_saved_model(wgvk_command):
    method = json.loads(wgvk_command("inspect model.wgvk --json")[1])["methods"]["forward"]
    assert method["inputs"][0] == {"name": "x", "dtype": "float32", "sizes": ["rows", 5]}
    assert (method["dynamic_sizes"], method["weights"]["bytes"]) == ({"rows": "1 to 9"}, 160)
    assert "aten.linear.default: 1" in wgvk_command("inspect model.wgvk")[1]
    assert "float32[rows, 4] BUFFER WIDTH_PACKED" in wgvk_command("inspect model.wgvk --dot")[1]
    assert r'label="a \"b\"\\\\x1b[2J"' in wgvk_command("inspect model.wgvk --dot")[1]


@pytest.mark.slow
def test_inspect_a_pte_without_a_gpu(tmp_path, wgvk_command, torch):
    from tests.pte.lowering import write_pte
    from tests.support import Function, randn

    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), Function(lambda x: x.cumsum(1)))
    path = write_pte(tmp_path, module, (randn(1, 2, 3, 3),))
    command, blind = [sys.executable, "-m", "wgvk", "inspect", path], {"VK_DRIVER_FILES": "none"}
    environment = os.environ | blind | {"VK_ICD_FILENAMES": "none"}
    done = subprocess.run([*command, "--json"], capture_output=True, env=environment, check=True)
    method = json.loads(done.stdout)["methods"]["forward"]
    assert (method["cpu_operators"], method["unsupported"]) == ({"aten::cumsum.out": 1}, [])
    assert (
        "float32[1, 3, 3, 3] TEXTURE_3D CHANNELS_PACKED" in wgvk_command(f"inspect {path} --dot")[1]
    )
    np.save("image.npy", randn(1, 2, 3, 3))
    np.save("ref.npy", module(randn(1, 2, 3, 3)).detach())
    assert wgvk_command(f"run {path} image.npy --as-exported --expect ref.npy")[0] == 0
    path.write_bytes(path.read_bytes().replace(b"cumsum", b"cumsun"))
    printed = wgvk_command(f"inspect {path}")[1]
    assert "the operator 'aten::cumsun.out'" in printed and "arg0: float32[1, 2, 3, 3]" in printed


def test_a_masked_logit_excuses_no_other_error(wgvk_command):
    x = X.copy()
    x[0] = -1e9
    np.save("masked.npy", x)
    want = x @ WEIGHT.T
    for shift, status in ((0, 0), (0.5, 1)):
        np.savez("ref.npz", want + np.float32(shift), WEIGHT[IDS])
        assert wgvk_command("run model.wgvk masked.npy ids.npy --expect ref.npz")[0] == status


def test_results_whose_paths_are_spelled_alike(wgvk_command):
    program = wgvk.Program()
    x = program.input("x", [3, 5])
    program.output({"a.b": program.call("aten.relu", x), "a": {"b": program.call("aten.neg", x)}})
    wgvk.compile(program).save("twins.wgvk")
    assert wgvk_command("run twins.wgvk x.npy -o out.npz")[0] == 0
    np.testing.assert_equal(dict(np.load("out.npz")), {"a.b": X.clip(0), "a.b~": -X})


def test_objects_beside_the_inputs_are_ignored(wgvk_command):
    np.savez("batch.npz", IDS, x=X, meta={"label": 3})
    assert wgvk_command("run model.wgvk batch.npz")[0] == 0


@needs_links
def test_a_loop_of_links_is_named(wgvk_command):
    os.symlink("loop", "loop")
    for command in (
        "run loop -o out.npz",
        "profile loop --trace t.json",
        "translate loop -o k",
    ):
        status, printed = wgvk_command(command)
        assert status == 1 and "symbolic links" in printed, command


@pytest.mark.slow
def test_redirected_output_is_utf8():
    program = wgvk.Program()
    program.output(program.call("aten.neg", program.input("图像", [3])))
    wgvk.compile(program).save("模型.wgvk")
    command = [sys.executable, "-m", "wgvk", "inspect", "模型.wgvk", "--dot"]
    done = subprocess.run(command, capture_output=True)
    assert "图像".encode() in done.stdout, done.stderr


@pytest.mark.slow
def test_check_passes_and_measures(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and len(report["cases"]) > 40
    assert min(report[x] for x in ("peak_gflops", "gemm_gflops", "bandwidth_gb_per_s")) > 0


def test_check_names_a_wrong_result(capsys, monkeypatch):
    wrong = Case("negation", [X], lambda call, x: call("aten.neg", x), np.abs)
    monkeypatch.setattr("wgvk.cli.check.cases", lambda: [wrong])
    for name in ("gigaflops", "gigabytes_per_second"):
        monkeypatch.setattr(f"wgvk.cli.check.{name}", lambda _: 1)
    assert main(["check"]) == 1
    assert "negation: relative error" in capsys.readouterr().out
