import pytest
import torch

from tests.support import get_test_context


@pytest.fixture(autouse=True)
def device():
    """Imported only here, since a registered device changes what PyTorch does in other tests."""
    import wgvk.torch  # noqa: F401

    torch.wgvk.set_context(get_test_context())
    torch.wgvk.set_strict(True)
    yield
    torch.wgvk.synchronize()
