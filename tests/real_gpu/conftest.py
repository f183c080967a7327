import pynvml
import pytest

from testbed.lab import eventually

from .card import handle, processes


@pytest.fixture
def lab(real):
    """GPU 0, which must be idle: these tests fill it."""
    eventually(lambda: not processes(), within=10)
    real.env["CUDA_VISIBLE_DEVICES"] = pynvml.nvmlDeviceGetUUID(handle())
    return real
