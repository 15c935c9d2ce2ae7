"""What the tests of GGUF share: files that the `gguf` package writes, from recorded ones."""

from pathlib import Path

import gguf
import numpy as np

RECORDED = Path(__file__).with_name("gguf_recorded")
TYPES = gguf.GGMLQuantizationType

# Where each block has its floats of 16 bits, if not just at its start.
_HALVES = {
    "Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,),
    "Q2_K": (80, 82), "Q3_K": (108,),
}  # fmt: skip


def random_blocks(kind, *shape, size=0.1):
    """Random bytes with finite scales, whose values are about as large as `size`."""
    values, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    random = np.random.default_rng([*shape, TYPES[kind]])
    blocks = random.integers(256, size=(np.prod(shape) // values, width), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(120, 124, len(blocks))
        return blocks.reshape(*shape[:-1], -1)
    halves = [blocks[:, at : at + 2].view(np.float16) for at in _HALVES.get(kind, (0,))]
    for half in halves:
        half[:] = random.uniform(-1, 1, half.shape)
    spread = gguf.dequantize(blocks, TYPES[kind]).std()
    for half in halves:
        half *= size / spread
    return blocks.reshape(*shape[:-1], -1)


def contents(name):
    """A recorded file's metadata, and its tensors."""
    reader = gguf.GGUFReader(RECORDED / f"{name}.gguf")
    fields = {k: x.contents() for k, x in reader.fields.items() if not k.startswith("GGUF.")}
    return fields, {each.name: np.array(each.data) for each in reader.tensors}


def write(path, metadata, tensors):
    """A tensor is floats, or a type's name and its blocks. None leaves a key or a tensor out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=TYPES[tensor[0]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def widened(name, kind_of, words=16):
    """A recorded model with 256 values in each row, and a type for each matrix by its name."""
    metadata, small = contents(name)
    sizes = {"embedding_length": 256, "feed_forward_length": 256, "vocab_size": words}
    sizes |= dict.fromkeys(["key_length", "value_length", "dimension_count"], 128)
    sizes["expert_feed_forward_length"] = 256
    metadata = {key: sizes.get(key.split(".")[-1], x) for key, x in metadata.items()}
    random, tensors = np.random.default_rng(0), {}
    for key, tensor in small.items():
        layer, shape = key.split(".")[-2], [*tensor.shape[:-2], 256, 256][-tensor.ndim :]
        if layer in ("attn_k", "attn_v", "attn_q_norm", "attn_k_norm"):
            shape[0] = 128
        elif layer in ("ffn_gate_inp", "attn_sinks") or key.endswith("exps.bias"):
            shape[0] = len(tensor)
        elif layer in ("token_embd", "output"):
            shape[0] = words
        if tensor.ndim == 1 or layer == "ffn_gate_inp" or key.endswith("bias"):
            tensors[key] = random.normal("norm" in key, 0.1, shape).astype(np.float32)
        elif (kind := kind_of(layer)) in ("F16", "BF16"):
            tensors[key] = (
                kind,
                gguf.quantize(random.normal(0, 0.1, shape).astype("f"), TYPES[kind]),
            )
        else:
            tensors[key] = kind, random_blocks(kind, *shape, size=0.03 + 0.002 * len(tensors))
    return metadata, tensors


def expanded(tensors):
    """By the `gguf` package."""
    return {
        name: gguf.dequantize(x[1], TYPES[x[0]]) if isinstance(x, tuple) else x
        for name, x in tensors.items()
    }
