"""`make test-oldest` has no Transformers, so the fixtures import what needs it."""

import gc
import os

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


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """Tracing takes most of a test's time, so the workers of one run share the traces on disk."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    downloads = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser(downloads)))
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield


@pytest.fixture(scope="session")
def small_decoder():
    from exporting import small

    return small("llama", tie_word_embeddings=True, initializer_range=0.2)


@pytest.fixture(scope="session")
def decoder_file(small_decoder, tmp_path_factory):
    from exporting import exported

    return exported(small_decoder, tmp_path_factory.mktemp("modèle"))
