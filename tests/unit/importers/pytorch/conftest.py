import pytest
import torch


@pytest.fixture
def inputs():
    """Also seeds torch, so that the modules that a test builds are reproducible."""
    torch.manual_seed(0)
    return torch.randn(7, 5)
