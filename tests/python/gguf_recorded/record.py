"""Writes this folder: miniature models as llama.cpp's converter saves them, with llama.cpp's own
logits, and two small vocabularies with its tokens. docs/testing.md says how to run it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE, PREFIX = map(Path, sys.argv[1:])
sys.path[:0] = [str(SOURCE / "gguf-py"), str(SOURCE)]

import conversion  # noqa: E402
import gguf  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from tensorweld._checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS  # noqa: E402

HERE = Path(__file__).parent
WORDS = 16
SHAPE = dict(
    vocab_size=WORDS, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
    num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=1024,
    initializer_range=0.3, pad_token_id=None, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
EXPERTS = dict(num_local_experts=3, num_experts_per_tok=2)
QWEN_EXPERTS = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=4)
WINDOW = dict(head_dim=4, sliding_window=5, num_hidden_layers=2)
GEMMA = WINDOW | dict(query_pre_attn_scalar=4)


def rope(kind, **others):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=50.0, **others))


ORIGINAL = dict(original_max_position_embeddings=256)
LLAMA3 = dict(low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
LONG = dict(partial_rotary_factor=0.75, short_factor=[1.0, 2.0, 3.0], long_factor=[4.0, 5.0, 6.0])
CAPS = dict(attn_logit_softcapping=2.0, final_logit_softcapping=5.0)
MODELS = {
    "llama": ("llama", dict(tie_word_embeddings=True, num_hidden_layers=2)),
    "llama-biases": ("llama", dict(attention_bias=True, head_dim=12, **rope("linear", factor=4.0))),
    "llama3": ("llama", rope("llama3", factor=8.0, **LLAMA3)),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "qwen3": ("qwen3", dict(head_dim=12)),
    "qwen2moe": ("qwen2_moe", QWEN_EXPERTS | dict(shared_expert_intermediate_size=12)),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | dict(norm_topk_prob=True, head_dim=4)),
    "gemma2": ("gemma2", GEMMA | CAPS),
    "gemma3": (
        "gemma3_text",
        GEMMA | dict(num_hidden_layers=6, rope_scaling=dict(rope_type="linear", factor=8.0)),
    ),
    "phi3": ("phi3", ORIGINAL | rope("longrope", **LONG)),
    "gpt-oss": ("gpt_oss", EXPERTS | WINDOW | rope("yarn", factor=4.0, **ORIGINAL)),
    "gpt2": ("gpt2", dict(max_position_embeddings=32, n_ctx=32)),
    "starcoder2": ("starcoder2", rope("default")),
    "stablelm": ("stablelm", dict(use_qkv_bias=True)),
    "stablelm-parallel": ("stablelm", dict(use_parallel_residual=True)),
    "nemotron": ("nemotron", {}),
    "minimax-m2": (
        "minimax_m2",
        EXPERTS
        | dict(head_dim=8, rotary_dim=4, scoring_func="sigmoid")
        | rope("default", partial_rotary_factor=0.5),
    ),
}
TEXT = (
    "  I'm sure HE'LL say it's camelCase, isn'T it?!\r\n\n\t x/y//\n/ 1234567 + 89 = z12 \n"
    "Na\u00efve \u7a7a\u6c17 \U0001f600<|end|> after\n<tool>  <|end|><s>end   "
)


def call(*words, **settings):
    return subprocess.run(words, check=True, capture_output=True, **settings).stdout


def convert(name, scratch):
    kind, changes = MODELS[name]
    fields = SHAPE | changes
    if kind == "gpt2":
        del fields["intermediate_size"], fields["num_key_value_heads"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 or "bias" in key:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder := scratch / name)
    words = {"model": {"vocab": list(range(WORDS))}, "added_tokens": []}  # only counted
    (folder / "tokenizer.json").write_text(json.dumps(words))

    def without_vocabulary(converter):
        converter.gguf_writer.add_tokenizer_model("no_vocab")
        converter.gguf_writer.add_vocab_size(WORDS)

    converter = conversion.get_model_class(type(model).__name__)
    converter.set_vocab = without_vocabulary
    converter(folder, gguf.LlamaFileType.ALL_F32, HERE / f"{name}.gguf").write()


def record_models(scratch):
    libraries = [f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib,--allow-shlib-undefined"]
    program = scratch / "logits"
    source = [HERE / "logits.cc", f"-I{PREFIX}/include"]
    call("c++", *source, *libraries, "-lllama", "-lggml", "-o", program)
    torch.manual_seed(0)
    recorded = {"ids": torch.randint(WORDS, (24,), dtype=torch.int32)}
    for name in MODELS:
        convert(name, scratch)
        logits = call(program, HERE / f"{name}.gguf", input=recorded["ids"].numpy().tobytes())
        recorded[name] = torch.frombuffer(bytearray(logits), dtype=torch.float32).view(-1, WORDS)
    save_file(recorded, HERE / "logits.safetensors")
    tool = PREFIX / "bin/llama-gguf-split"
    call(tool, "--split-max-tensors", "8", HERE / "llama.gguf", HERE / "split")


def trained(text, alphabet):
    """Without a pre-tokenizer, so that merges cross every place where one might cut."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces = [text[start : start + size] for size in (2, 3, 5) for start in range(len(text))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=520, initial_alphabet=alphabet)
    made.train_from_iterator(pieces, trainer)
    model = json.loads(made.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))


def write_vocabulary(path, tokens, merges=None, pre=None, architecture="llama"):
    writer, kinds = gguf.GGUFWriter(path, architecture), gguf.TokenType
    added = {"<unk>": kinds.UNKNOWN, "<tool>": kinds.USER_DEFINED}
    added = (
        dict.fromkeys(["<unk>", "<s>", "</s>", "<|end|>", "<|endoftext|>"], kinds.CONTROL) | added
    )
    if not merges:
        added |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens = [*added, *(token for token in tokens if token not in added)]
    writer.add_name(architecture)
    writer.add_tokenizer_model("gpt2" if merges else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([added.get(token, kinds.NORMAL) for token in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if merges:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(merges)
    else:
        writer.add_token_scores([-float(number * 37 % 1009) for number in range(len(tokens))])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    words = ["-m", path, "--stdin", "--ids", "--no-escape"]
    return json.loads(call(PREFIX / "bin/llama-tokenize", *words, input=TEXT.encode()))


def record_vocabularies():
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(level.pre_tokenize_str(TEXT)[0][0], level.alphabet())
    tokens.append("\u0120camelCase")  # which no merge makes
    pieces, _ = trained(TEXT.encode("ascii", "ignore").decode().replace(" ", "\u2581"), [])
    ids = {x: write_vocabulary(HERE / "pairs.gguf", tokens, merges, x) for x in PRE_TOKENIZERS}
    for name in ("phi3", "llama"):
        ids[name] = write_vocabulary(HERE / "pieces.gguf", pieces, architecture=name)
    lines = [f"{json.dumps(key)}: {json.dumps(x)}" for key, x in ({"text": TEXT} | ids).items()]
    (HERE / "tokens.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


with tempfile.TemporaryDirectory() as folder:
    record_models(Path(folder))
record_vocabularies()
