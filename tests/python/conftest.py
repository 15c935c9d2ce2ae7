import gc

import pytest
import tensorweld
import torch


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all that PyTorch has imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture(params=tensorweld.kernel_sets())
def kernel_set(request, monkeypatch):
    monkeypatch.setenv("TENSORWELD_ISA", request.param)
    return request.param
