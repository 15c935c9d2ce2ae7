"""Writing the graph of a mapped model, for a checkpoint that gives the same tokens that way.

That of a GGUF file holds its weights itself.
"""

import json
from pathlib import Path
from typing import Any

from .._checkpoints.loading import holds_encoder, load_decoder, require_tokenizer
from .._files.generation_config import only_in_transformers
from .._files.hub import CONFIG, Checkpoint, read_json
from .._files.mapped import PLACES, NeedsPyTorch, Piece, load_mapped
from .._files.tokenizer import TOKENIZER_CONFIG
from . import archive
from .differences import token_differences, try_fixed_cache
from .extra_files import extra_files
from .step import Step
from .weight_places import find_weights

# The share of the weights that the file may hold itself, if they lie nowhere in the checkpoint.
_MOST_COPIED = 0.02

# Batches, tokens and capacities, from the least that a decoder uses to the most.
_SIZES = [(1, 1, 256), (1, 2, 256), (1, 512, 768), (1, 1, 2**20), (1, 512, 2**20)]


def _refuse_own_code(checkpoint: Checkpoint) -> None:
    paths = filter(None, map(checkpoint.find, (CONFIG, TOKENIZER_CONFIG)))
    if checkpoint.trust_remote_code and any("auto_map" in read_json(path) for path in paths):
        raise NeedsPyTorch("it has Python code of its own")


def _refuse_differences(model: Any, tokenizer: Any) -> None:
    if keys := only_in_transformers(model.generation_config.to_dict()):
        raise NeedsPyTorch(f"its generation config has {keys[0]}")
    if line := next(token_differences(model, tokenizer), None):
        raise NeedsPyTorch(line)


def _places(checkpoint: Checkpoint, model: Any) -> dict[str, list[Piece]]:
    paths = checkpoint.weight_files(getattr(model.config, "transformers_weights", None))
    if not all(path.endswith(".safetensors") for path in paths):
        raise NeedsPyTorch("its weights are not in safetensors files")
    weights = dict(model.named_parameters(remove_duplicate=False))
    places = find_weights(weights, [str(Path(path).resolve()) for path in paths])
    copied = {name: weight.nbytes for name, weight in weights.items() if name not in places}
    if sum(copied.values()) > _MOST_COPIED * sum(weight.nbytes for weight in weights.values()):
        raise NeedsPyTorch(f"loading rearranges {max(copied, key=copied.__getitem__)}")
    return places


def write_graph(checkpoint: Checkpoint, dtype: str, path: Path) -> None:
    if holds_encoder(checkpoint):
        raise NeedsPyTorch(
            "it is an encoder, of which 'tensorweld export' makes a file that does not"
        )
    if not checkpoint.gguf_file:
        _refuse_own_code(checkpoint)
    tokenizer = require_tokenizer(checkpoint)
    model = load_decoder(checkpoint, dtype)
    _refuse_differences(model, tokenizer)
    places = {} if checkpoint.gguf_file else _places(checkpoint, model)
    try:
        step = Step(model)
        if lines := try_fixed_cache(model, step):
            raise ValueError(lines[0])
        files = extra_files(model, step, tokenizer) | {PLACES: json.dumps(places)}
        archive.save(archive.exported_program(model, step, places), files, str(path))
        fallbacks = load_mapped(path, {}).report().fallbacks
    except (MemoryError, OSError):
        raise
    except Exception as error:  # a model's code may raise anything on symbolic tensors
        raise NeedsPyTorch(f"it cannot be exported: {error}") from None
    if fallbacks:
        raise NeedsPyTorch(f"there is no kernel for {', '.join(fallbacks)}")
    if not all(map(step.trace.facts.holds_for, _SIZES)):
        raise NeedsPyTorch("its code branches on the length of a sequence")
