import gc

import pytest
import tensorweld
import torch
from exporting import exported, small
from tensorweld import _decoder

_traces = {}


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


def _structure(module):
    """All that a trace sees of one module, which its tensors' values are not."""
    plain = (bool, int, float, str, tuple)
    settings = [item for item in vars(module).items() if isinstance(item[1], plain)]
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return type(module), settings, [(name, type(t), t.dtype, t.shape) for name, t in tensors]


@pytest.fixture(autouse=True)
def shared_traces(monkeypatch):
    """Tracing takes most of a test's time, so models of one structure are traced once."""
    trace_step = _decoder.trace_step

    def trace(model, form, layout, sizes, with_sources):
        modules = [(name, _structure(module)) for name, module in model.named_modules()]
        config = model.config.to_dict() | {"_name_or_path": None}
        key = repr(
            (modules, config, model.config._attn_implementation, form, tuple(sizes), with_sources)
        )
        if key not in _traces:
            _traces[key] = trace_step(model, form, layout, sizes, with_sources)
        return _traces[key]

    monkeypatch.setattr(_decoder, "trace_step", trace)


@pytest.fixture(scope="session")
def small_decoder():
    return small("llama", tie_word_embeddings=True, initializer_range=0.2)


@pytest.fixture(scope="session")
def decoder_file(small_decoder, tmp_path_factory):
    return exported(small_decoder, tmp_path_factory.mktemp("modèle"))
