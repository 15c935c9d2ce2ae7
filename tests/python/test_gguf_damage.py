"""Damaged GGUF files. TENSORWELD_GGUF_TRIALS multiplies the seeded trials."""

import os
import random
import shutil
import struct
import warnings

import pytest
import torch
from gguf_writing import RECORDED
from tensorweld._checkpoints.gguf import container
from tensorweld._checkpoints.loading import load_model, load_tokenizer
from tensorweld._files.hub import Checkpoint

TRIALS = int(os.environ.get("TENSORWELD_GGUF_TRIALS", 1))
EDGES = [0, 1, 2, 3, 8, 9, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, sizes, kind, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


KEY, DATA = header(0, 1) + string(b"k"), bytes(256)


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (b"", OSError, "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", OSError, "is a Git LFS pointer"),
        (b"GGUF\3", OSError, "runs past the end"),
        (header(0, 0, 1), ValueError, "version 1"),
        (header(0, 0, 3 << 24), ValueError, "big-endian"),
        (header(2**60, 0), OSError, "tensors, and the limit is 65536"),
        (KEY + struct.pack("<IIQ", 9, 0, 2**40), OSError, "items in k, and the limit"),
        (KEY + struct.pack("<IIQ", 9, 9, 1), OSError, "k has arrays within an array"),
        (KEY + struct.pack("<I", 13), OSError, "k has the unknown type 13"),
        (KEY + struct.pack("<I", 8) + string(b"\xff"), OSError, "is not UTF-8"),
        (header(0, 2) + 2 * (string(b"k") + bytes(5)), OSError, "it has k twice"),
        (header(0, 1) + string(b"general.alignment") + bytes(5), OSError, "not a power of two"),
        (header(1, 0) + tensor(b"w", [1] * 5, 0), OSError, "5 dimensions in w"),
        (header(1, 0) + tensor(b"w", [32], 133) + DATA, ValueError, "w has the type 133"),
        (header(1, 0) + tensor(b"w", [31], 8) + DATA, OSError, "which Q8_0 cannot hold"),
        (header(1, 0) + tensor(b"w", [2**63, 2], 0) + DATA, OSError, "w ends at byte"),
        (header(2, 0) + tensor(b"v", [9], 0) + tensor(b"w", [8], 0, 32) + DATA, OSError, "start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(data, kind, message, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(kind, match=rf"^\S+model\.gguf.*{message}"):
        load_model(Checkpoint(str(path)))


def test_a_header_has_a_limit(tmp_path):
    with open(path := tmp_path / "model.gguf", "wb") as file:
        file.write(KEY + struct.pack("<IQ", 8, container.MOST_HEADER_BYTES))
        file.truncate(2 * container.MOST_HEADER_BYTES)
    with pytest.raises(OSError, match="its header has more than 134217728 bytes"):
        load_model(Checkpoint(str(path)))


def test_parts_that_do_not_belong(tmp_path):
    first, second, third = (shutil.copy(x, tmp_path) for x in sorted(RECORDED.glob("split-*")))
    with pytest.raises(OSError, match=r"split\.count 3, but is named as part 1 of 1"):
        load_model(Checkpoint(shutil.copy(first, str(tmp_path / "renamed.gguf"))))
    shutil.copy(third, second)
    with pytest.raises(OSError, match=r"has split\.no 2 .* named as part 2 of 3"):
        load_model(Checkpoint(first))
    os.remove(second)
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.gguf is missing"):
        load_model(Checkpoint(first))


def damaged(whole, end, draw):
    """Within the first `end` bytes. Most damage spares the names, so that it is met late."""
    data, at = bytearray(whole), draw.randrange(end)
    how = draw.randrange(8)
    if how == 0:
        return data[: draw.randrange(len(data))]
    if how == 1:
        return data[:at] + draw.randbytes(draw.randrange(9)) + data[at + draw.randrange(9) :]
    while how > 3 and data[at] > 31:
        at = draw.randrange(end)
    if how % 2:
        data[at] ^= 1 << draw.randrange(8)
    else:
        size = draw.choice([1, 4, 8])
        data[at : at + size] = draw.choice(EDGES).to_bytes(8, "little")[:size]
    return data


def run_model(checkpoint):
    assert load_model(checkpoint)(torch.tensor([[0, 1]])).logits.shape[:2] == (1, 2)


def run_tokenizer(checkpoint):
    if tokenizer := load_tokenizer(checkpoint):
        assert isinstance(tokenizer.decode(tokenizer.encode("a b\n1")), str)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        *((name, run_model) for name in ("llama3", "gpt-oss", "phi3", "gemma2", "qwen2moe")),
        *((name, run_tokenizer) for name in ("pairs", "pieces")),
    ],
)
def test_seeded_damage_loads_or_gets_one_line(name, use, tmp_path):
    whole, path = (RECORDED / f"{name}.gguf").read_bytes(), tmp_path / "model.gguf"
    file = container.read_file(Checkpoint(str(RECORDED / f"{name}.gguf")))
    end = len(whole) - sum(each.blocks.nbytes for each in file.tensors.values())
    refused = 0
    for seed in range(40 * TRIALS):
        path.unlink(missing_ok=True)
        path.write_bytes(damaged(whole, end, random.Random(seed)))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                use(Checkpoint(str(path)))
        except (OSError, ValueError) as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error), seed
            assert "Error: " not in str(error), seed  # as when another library has stumbled
            refused += 1
    assert refused > 20 * TRIALS
