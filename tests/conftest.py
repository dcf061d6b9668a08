import os
import shutil

import hypothesis
import pytest

from tests.support import get_test_context

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-samples", action="store_true", help="run every OpInfo sample, not a seeded share"
    )


@pytest.fixture
def context():
    """The default adapter, with a check on every index."""
    return get_test_context()


@pytest.fixture(params=["cpu", "discrete"])
def either_class(request):
    """The default adapter under each class's storage and schedules."""
    return get_test_context(request.param)


@pytest.fixture
def shader_tools():
    """naga-cli and glslang. CI must have them."""
    missing = [tool for tool in ("naga", "glslangValidator") if not shutil.which(tool)]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")
