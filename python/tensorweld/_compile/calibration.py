"""Running a model on the option `calibration`, or for int4 on text of its own."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._files import rounding
from .._fx.distributed import is_sharded
from .._fx.text import DTYPE_CODES
from .._options import Options
from .._runtime.engine import Engine
from .._runtime.weights import describe
from .._torch import pytree
from .._transformers.fakes import model_tensors
from .._transformers.fast_path import CACHE_KEYWORDS

Call = tuple[tuple[Any, ...], dict[str, Any]]

_EXCERPT_SHARE = 64
_BESIDE_TOKENS = {"labels", "token_type_ids"}  # a dataset has them, and generating does without


def _read_calls(given: Any) -> Iterable[Call]:
    """Each call is a tensor, a tuple of arguments, or a mapping of keywords."""
    for call in [given] if isinstance(given, Tensor | Mapping) else given:
        if isinstance(call, str):
            raise TypeError("calibration takes calls of the model, so tokenise the text first")
        if isinstance(call, Mapping):
            yield (), dict(call)
        else:
            yield tuple(call) if isinstance(call, tuple | list) else (call,), {}


def _digest(tensor: Tensor) -> int:
    return _native.weight_digest(describe(tensor))


def _prompts(calls: Iterable[Call]) -> rounding.Rows | None:
    """The tokens without their padding. None if a call has more than tokens."""
    rows = []
    for args, kwargs in calls:
        if args and not kwargs and all(isinstance(each, int) for each in args):
            args = (args,)  # a list of ids
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
        if ids is None or given.keys() - _BESIDE_TOKENS or len(args) > 2:
            return None
        ids = torch.as_tensor(ids)
        rows.append((ids.flatten() if mask is None else ids[torch.as_tensor(mask).bool()]).tolist())
    return rows


def _language_model(model: Any, run: Callable[..., Any]) -> rounding.LanguageModel | None:
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        return None
    keywords: dict[str, Any] = {"use_cache": True, "return_dict": True}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        keywords["logits_to_keep"] = 1
    caches: dict[str, Any] = {}

    def step(rows: rounding.Rows, continues: bool) -> list[bytes]:
        if not continues:
            caches.clear()
        output = run(input_ids=torch.tensor(rows), **keywords, **caches)
        caches.update({key: output[key] for key in CACHE_KEYWORDS if key in output})
        return [row.float().numpy().tobytes() for row in output.logits[:, -1]]

    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    first_token = model.generation_config.bos_token_id
    return rounding.LanguageModel(step, config.vocab_size, positions, first_token)


def _as_one_batch(calls: list[Call]) -> Call:
    def join(first: Any, *others: Any) -> Any:
        if isinstance(first, Tensor) and first.dim() and others:
            return torch.cat([first, *others])
        if any(each != first for each in others):
            raise ValueError(f"an argument is {first!r} in only some")
        return first

    try:
        joined: Call = pytree.tree_map(join, *calls)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            "int4 needs one or more calibration calls that differ only along the first axis of "
            f"their tensors, since it runs them as one batch: {error}"
        ) from None
    return joined


def _round_on_calls(
    engine: Engine,
    options: Options,
    digests: rounding.Digests,
    calls: list[Call],
    run: Callable[..., Any],
) -> None:
    whole = excerpt = _as_one_batch(calls)
    leaves = pytree.tree_leaves(whole)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    if len(sizes := {each.shape[:1] for each in tensors}) == 1 and (size := sizes.pop()):
        count = -(-size[0] // _EXCERPT_SHARE)
        excerpt = pytree.tree_map_only(Tensor, lambda each: each[:count], whole)
    inputs = (
        list(map(_digest, tensors)),
        [repr(each) for each in leaves if not isinstance(each, Tensor)],
    )
    runs = (lambda: run(*excerpt[0], **excerpt[1])), (lambda: run(*whole[0], **whole[1]))
    rounding.calibrate(engine.handle, options, digests, inputs, lambda _: runs)


def _is_quantised_already(model: torch.nn.Module) -> bool:
    """Whether it has narrow layers, and no matrix of floats but embeddings and the head."""
    narrow = {each for each in model.modules() if hasattr(each, "weight_scale")}
    spared = {*narrow, getattr(model, "get_output_embeddings", lambda: None)()}
    others = (
        x for x in model.modules() if x not in spared and not isinstance(x, torch.nn.Embedding)
    )
    return bool(narrow) and not any(p.dim() > 1 for x in others for p in x.parameters(False))


def _round(engine: Engine, options: Options, target: Any, run: Callable[..., Any]) -> None:
    if is_sharded(target):
        raise ValueError("int4 cannot calibrate DTensors: give the whole model, and the option tp")
    is_module, given = isinstance(target, torch.nn.Module), options.get("calibration")
    calls = None if given is None else list(_read_calls(given))
    language = _language_model(target, run) if is_module else None
    prompts = _prompts(calls) if language and calls is not None else None
    if not is_module or not (language or calls is not None):
        reason = "without the option calibration" if is_module else "in a plain function"
        warnings.warn(f"{reason}, int4 rounds to nearest, which is far less accurate", stacklevel=4)
        return
    if _is_quantised_already(target):
        warnings.warn(rounding.NOTHING_TO_CALIBRATE, stacklevel=4)
        return
    held = model_tensors(target).items()
    digests = {name: _digest(each) for name, each in held if each.dtype in DTYPE_CODES}
    if language and (calls is None or prompts is not None):
        language.calibrate(engine.handle, options, digests, prompts)
    else:
        _round_on_calls(engine, options, digests, calls or [], run)


def calibrate(engine: Engine, options: Options, target: Any, run: Callable[..., Any]) -> None:
    """Does nothing if the options ask for nothing. `run` calls `target` through the engine."""
    if _native.rounding_applies(engine.handle):
        with torch.no_grad():
            return _round(engine, options, target, run)
    if options.get("calibration") is None:
        return
    if options.get("quantize") is None:
        raise _native.OptionError("the option calibration needs quantize")
    _native.calibrate(engine.handle, True)
    try:
        with torch.no_grad():
            for args, kwargs in _read_calls(options["calibration"]):
                run(*args, **kwargs)
    finally:
        _native.calibrate(engine.handle, False)
