import os
import re
import shutil
from pathlib import Path

import hypothesis
import pytest

import wgvk
from tests.contexts import BASE, SMALLEST_LIMITS, get_test_context
from wgvk.codegen.module import Module
from wgvk.glsl.tools import run_tool

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-samples", action="store_true", help="run every OpInfo sample, and the large models"
    )
    parser.addoption("--adapter-class", help="use this class's storage and schedules throughout")
    parser.addoption(
        "--smallest", action="store_true", help="keep to WebGPU's default limits and features"
    )
    parser.addoption("--validate", action="store_true", help="use Khronos' validation layer")
    parser.addoption("--programs", type=int, default=120, help="how many random programs to run")


def pytest_configure(config):
    # The hub's HTTP client fails on a timeout of over 2^31 ms.
    if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 1 << 20))
    if config.option.validate:
        os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
        os.environ["VK_LAYER_ENABLES"] = (
            "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
        )
        wgvk.get_context()
        assert "libVkLayer_khronos_validation" in Path("/proc/self/maps").read_text()
    BASE["adapter_class"] = config.option.adapter_class
    if config.option.smallest:
        BASE.update(features=(), limits=SMALLEST_LIMITS)
    if any(BASE.values()):
        wgvk.gpu.context._default = wgvk.Context(**BASE)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Without the optional features, what needs one is refused by name."""
    try:
        return (yield)
    except wgvk.Error as error:
        is_small = (
            item.config.option.smallest or "shader-int64" not in get_test_context().traits.features
        )
        if is_small and re.search("shader-int64|copy float64|no timestamp", str(error)):
            pytest.skip(str(error))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.when == "call" and (found := re.search("Validation Error: .*", report.capstdout)):
        report.outcome, report.longrepr = "failed", found[0]
    return report


@pytest.fixture
def context():
    """The default adapter, with a check on every index."""
    return get_test_context()


@pytest.fixture(params=["cpu", "discrete"])
def either_class(request):
    """The default adapter under each class's storage and schedules."""
    return get_test_context(request.param)


@pytest.fixture
def torch():
    """For the few tests that need it in a file that `make windows` runs."""
    return pytest.importorskip("torch")


@pytest.fixture
def takes_long(request):
    """For tests that CI has no time for."""
    if not request.config.getoption("--all-samples"):
        pytest.skip("it runs with --all-samples")


@pytest.fixture
def shader_tools():
    """naga-cli and glslang. CI must have them."""
    missing = [tool for tool in ("naga", "glslangValidator") if not shutil.which(tool)]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")


@pytest.fixture(scope="session", autouse=True)
def empty_cache_folder(tmp_path_factory):
    """The user's tunings and schedules are neither read nor replaced."""
    os.environ["WGVK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def every_rendered_shader_passes_naga_cli(tmp_path_factory):
    """Validates each variant of each template that any test renders."""
    sources, finish = set(), Module.finish

    def note(*args):
        dispatch = finish(*args)
        if dispatch.shader.trusted:  # the others include users' text, some wrong on purpose
            sources.add(source := dispatch.shader.source)
            # lavapipe takes these, and NVIDIA's compiler garbles them.
            assert not re.search(r"(var<workgroup>|struct ).*bool", source)
        return dispatch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Module, "finish", note)
        yield
    if shutil.which("naga") or os.environ.get("CI"):
        folder = tmp_path_factory.mktemp("shaders")
        paths = [folder / f"{number}.wgsl" for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source)
        for start in range(0, len(paths), 500):
            run_tool("naga", "--bulk-validate", *paths[start : start + 500])
