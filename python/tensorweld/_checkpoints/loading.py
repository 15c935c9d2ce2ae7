"""A checkpoint as Transformers' objects. Every command and function loads through here.

The modules that know Transformers' insides are imported only once its version has been checked.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from .._files.generation_config import GENERATION_CONFIG
from .._files.hub import CONFIG, Checkpoint, one_line, read_json, refuse_pointer
from .._files.tokenizer import TOKENIZER_CONFIG
from .._versions import require_for_models

_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json",
    "vocab.json", "vocab.txt", "merges.txt",
)  # fmt: skip
_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")


def load_config(checkpoint: Checkpoint) -> Any:
    require_for_models()
    from .config import read_config

    return read_config(checkpoint)


def _choose_dtype(requested: Any, config: Any, default: torch.dtype) -> torch.dtype:
    if requested in ("auto", None):
        requested = config.dtype or config.get_text_config().dtype or default
    dtype = getattr(torch, requested, None) if isinstance(requested, str) else requested
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(f"the dtype is {requested}, not bfloat16, float16 or float32")
    return dtype


def _generation_config(checkpoint: Checkpoint) -> Any:
    """Transformers would pass over a damaged file, and with it the tokens that end an answer."""
    from transformers import GenerationConfig

    from .config import blaming

    if checkpoint.find(GENERATION_CONFIG):
        with blaming(checkpoint, GENERATION_CONFIG) as fields:
            return GenerationConfig.from_dict(fields)
    with blaming(checkpoint) as fields:
        return GenerationConfig.from_model_config(fields)


def _load_gguf(checkpoint: Checkpoint, dtype: torch.dtype | str, *, with_data: bool) -> Any:
    require_for_models()
    from .config import blaming, build_skeleton, model_class
    from .gguf import container, settings, vocabulary, weights

    file = container.read_file(checkpoint)
    with blaming(checkpoint):
        config = settings.read_config(file)
        generation = vocabulary.read_generation_config(file, config.vocab_size)
    chosen = _choose_dtype(dtype, config, weights.auto_dtype(file))
    model = build_skeleton(
        checkpoint, model_class(checkpoint, config, decoder=True), config, chosen
    )
    model.generation_config = generation
    with blaming(checkpoint):
        is_auto = dtype in ("auto", None)
        expanded = weights.fill(model, file, keeps_halves=is_auto, with_data=with_data)
    if expanded:
        warnings.warn(
            f"{checkpoint}: tensors of {', '.join(expanded)} are expanded to floats, which take "
            "more memory and time",
            stacklevel=2,
        )
    return model.eval().requires_grad_(False)


def _gguf_tokenizer(checkpoint: Checkpoint) -> Any:
    from .config import blaming
    from .gguf import container, vocabulary

    file = container.read_file(checkpoint)
    with blaming(checkpoint):
        return vocabulary.read_tokenizer(file)


def _without_absent_head(cls: Any, config: Any, stored: Iterable[str]) -> Any:
    """An embedding model is saved bare, and its config may still name its first class."""
    from transformers import MODEL_MAPPING

    is_bare = not any(name.startswith(f"{cls.base_model_prefix}.") for name in stored)
    is_stale = is_bare and cls.__name__.endswith(_PRETRAINING) and not cls.can_generate()
    return MODEL_MAPPING.get(type(config), cls) if is_stale else cls


def _load(checkpoint: Checkpoint, dtype: torch.dtype | str, *, decoder: bool) -> Any:
    if checkpoint.gguf_file:
        return _load_gguf(checkpoint, dtype, with_data=True)
    config = load_config(checkpoint)
    from .compressed import fill_quantised
    from .config import blaming, build_skeleton, model_class
    from .floats import load_floats
    from .methods import read_method
    from .tensors import Tensors

    cls = model_class(checkpoint, config, decoder=decoder)
    with blaming(checkpoint):
        method = read_method(config)  # a refusal should not wait for a download
    paths = checkpoint.weight_files(getattr(config, "transformers_weights", None))
    tensors = Tensors(checkpoint, paths)
    cls = _without_absent_head(cls, config, tensors.left)
    chosen = _choose_dtype(dtype, config, tensors.float_dtype())
    model = build_skeleton(checkpoint, cls, config, chosen)
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint)
    if method:
        fill_quantised(model, tensors, method)
    else:
        model = load_floats(checkpoint, model, tensors, chosen)
    return model.eval().requires_grad_(False)


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """An eager model of the class that the checkpoint names, ready for inference."""
    return _load(checkpoint, dtype, decoder=False)


def load_decoder(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """The same for text alone: Transformers' causal language model for the checkpoint, where it has
    one. An encoder is refused."""
    return _load(checkpoint, dtype, decoder=True)


def _quiet_config(checkpoint: Checkpoint) -> Any:
    """For questions about it. A model gets a config of its own, which building it changes."""
    if CONFIG not in checkpoint.parsed:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # loading the model gives them
            checkpoint.parsed[CONFIG] = load_config(checkpoint)
    return checkpoint.parsed[CONFIG]


def load_generative(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """As `load_decoder`, but it also takes an encoder-decoder that generates."""
    if checkpoint.gguf_file or not _quiet_config(checkpoint).is_encoder_decoder:
        return load_decoder(checkpoint, dtype)
    if not (model := load_model(checkpoint, dtype)).can_generate():
        raise ValueError(f"{checkpoint} is a {type(model).__name__}, which generates no text")
    return model


def _quiet_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """That which it names, and its config."""
    config = _quiet_config(checkpoint)
    from .config import model_class

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # loading the model gives them
        return model_class(checkpoint, config, decoder=False), config


def require_generative(checkpoint: Checkpoint) -> None:
    """For an export of what is no encoder of text, before any weight is fetched."""
    if checkpoint.gguf_file:
        return
    cls, config = _quiet_class(checkpoint)
    from .config import generative_class

    if not cls.can_generate() and generative_class(config) is None:
        raise ValueError(
            f"{checkpoint} is a {cls.__name__}, and not a decoder, an encoder-decoder or an "
            "embedding model of text; tensorweld.compile takes any"
        )


def holds_encoder(checkpoint: Checkpoint) -> bool:
    """Whether it is an encoder of text, bare or with the head of its pretraining."""
    if checkpoint.gguf_file:
        return False
    cls, config = _quiet_class(checkpoint)
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_bare = cls.__name__.endswith(("Model", *_PRETRAINING))
    is_text = type(config) in MODEL_FOR_MASKED_LM_MAPPING and cls.main_input_name == "input_ids"
    return is_bare and is_text and not (config.is_encoder_decoder or cls.can_generate())


def load_encoder(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """Without any head."""
    return load_model(checkpoint, dtype).base_model


def weightless_model(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """As `load_decoder`, on the meta device, from config.json or a GGUF file's header alone."""
    if checkpoint.gguf_file:
        return _load_gguf(checkpoint, dtype, with_data=False)
    config = load_config(checkpoint)
    from .config import build_skeleton, model_class

    cls = model_class(checkpoint, config, decoder=True)
    model = build_skeleton(checkpoint, cls, config, _choose_dtype(dtype, config, torch.bfloat16))
    model.generation_config = _generation_config(checkpoint)
    return model.eval().requires_grad_(False)


def _explain_tokenizer_failure(checkpoint: Checkpoint, error: Exception) -> None:
    """Raises what names the file at fault. Returns if there is no tokenizer to be had."""
    from .config import NEEDS_TRUST

    found = {file: checkpoint.find(file) for file in _VOCABULARIES + _TOKENIZER_SETTINGS}
    paths = {file: path for file, path in found.items() if path}
    for path in paths.values():
        (read_json if path.endswith(".json") else refuse_pointer)(path)
    if "trust_remote_code" in str(error):
        raise ValueError(f"{paths.get(TOKENIZER_CONFIG, checkpoint)}: {NEEDS_TRUST}") from None
    if not paths.keys() & _VOCABULARIES:
        return
    if isinstance(error, ImportError):
        warnings.warn(f"{checkpoint}: its tokenizer is not loaded: {one_line(error)}", stacklevel=2)
        return
    raise ValueError(
        f"{checkpoint}: no tokenizer can be made from {', '.join(paths)}: "
        f"{type(error).__name__}: {one_line(error)}"
    ) from error


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """None if there is none. From a bare config, Transformers makes one of special tokens only."""
    require_for_models()
    if checkpoint.gguf_file:
        return _gguf_tokenizer(checkpoint)
    from transformers import AutoTokenizer

    config = _quiet_config(checkpoint)
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, **checkpoint.keywords()
        )
    except Exception as error:  # the tokenizers package raises nothing narrower
        _explain_tokenizer_failure(checkpoint, error)
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None


def require_tokenizer(checkpoint: Checkpoint) -> Any:
    if (tokenizer := load_tokenizer(checkpoint)) is None:
        raise ValueError(f"{checkpoint} has no tokenizer, so it cannot be given text")
    return tokenizer
