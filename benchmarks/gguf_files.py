"""Writes a Llama or a Qwen3 as a GGUF file, for llama.cpp and its forks."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch

_TYPES = gguf.GGMLQuantizationType
# By the name of a file's type, those of the layers' matrices and of the output head. A head has 8
# bits beside layers of 4, as it has under `w4a8`.
FILE_TYPES = {
    "F32": (_TYPES.F32, _TYPES.F32),
    "BF16": (_TYPES.BF16, _TYPES.BF16),
    "Q8_0": (_TYPES.Q8_0, _TYPES.Q8_0),
    "Q4_0": (_TYPES.Q4_0, _TYPES.Q8_0),
}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}


def add_shape(writer: gguf.GGUFWriter, config: Any, keys: int, values: int, rotated: int) -> None:
    """The numbers are widths of a head."""
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(keys)
    writer.add_value_length(values)
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    """SmolLM2's: byte pairs, with its own way of splitting words."""
    pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges([" ".join(merge) for merge in pairs["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def _weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A GGUF Llama rotates neighbours, where Transformers rotates halves."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        yield str(names.get_name(name, try_suffixes=[".weight"])), weight.detach()


def write_gguf(model: Any, file_type: str, path: Path, tokenizer: Any = None) -> Path:
    writer = gguf.GGUFWriter(path, model.config.model_type)
    add_shape(writer, model.config, *[model.config.head_dim] * 3)
    if tokenizer is None:
        writer.add_tokenizer_model("no_vocab")
    else:
        _add_tokenizer(writer, tokenizer)
    layers, head = FILE_TYPES[file_type]
    for name, weight in _weights(model):
        kind = _TYPES.F32 if weight.dim() == 1 else layers if name.startswith("blk.") else head
        if kind == _TYPES.BF16:
            data = weight.bfloat16().view(torch.uint8).numpy()
        else:
            data = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    return finish(writer, path)


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
