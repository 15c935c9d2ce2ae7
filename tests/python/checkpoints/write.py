"""Has a quantisation tool write one of the miniature checkpoints here: `write.py NAME`.

Beside it go the logits, in fp32, of a float model that holds the tool's own dequantised weights.
README.md names the tools, which are not among the tests' dependencies.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 48
SIZES = dict(
    hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=1, head_dim=32, vocab_size=VOCABULARY, tie_word_embeddings=True,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.1,
)  # fmt: skip
MIXTURE = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=64)


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def save_floats(folder, model_type, **changes):
    config = AutoConfig.for_model(model_type, **SIZES | changes)
    model = AutoModelForCausalLM.from_config(config).half().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        elif name.endswith("o_proj.weight"):
            parameter[::5].abs_()  # these rows' zero point is 0, which GPTQ's v1 stores as -1
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(pad_token="w0", bos_token="w1", eos_token="w2")
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def gptqmodel(floats, out, model_type, sizes=None, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    save_floats(floats, model_type, **sizes or {})
    model = GPTQModel.load(floats, QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    rows = tokens(16, 64).tolist()
    model.quantize([dict(input_ids=row, attention_mask=[1] * len(row)) for row in rows])
    model.save(out)
    loaded = GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    layers = {name: each for name, each in loaded.named_modules() if hasattr(each, "qweight")}
    for layer in layers.values():
        layer.scales = layer.scales.float()
    return {name: layer.dequantize_weight().T for name, layer in layers.items()}


def autoawq(floats, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    save_floats(floats, "qwen2")
    model = AutoAWQForCausalLM.from_pretrained(floats, device_map="cpu")
    settings = dict(q_group_size=32, w_bit=4, version="GEMM", modules_to_not_convert=["k_proj"])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(floats)
    rows = tokens(16, 64).tolist()
    model.quantize(tokenizer, settings, calib_data=rows, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(out)
    return {
        name: dequantize_gemm(each.qweight, each.qzeros, each.scales.float(), 4, 32).T
        for name, each in model.model.named_modules()
        if hasattr(each, "qweight")
    }


def llmcompressor(floats, out):
    from compressed_tensors import ModelCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    save_floats(floats, "llama")
    model = AutoModelForCausalLM.from_pretrained(floats, torch_dtype=torch.float32)
    weights = dict(num_bits=4, strategy="group", group_size=32, actorder="group")
    groups = dict(group_0=dict(targets=["Linear"], weights=weights))
    rows = tokens(16, 64)
    data = Dataset.from_dict(dict(input_ids=rows, attention_mask=torch.ones_like(rows)))
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
    model.save_pretrained(out, save_compressed=True)
    compressor = ModelCompressor.from_pretrained(out)
    schemes = {n: m.quantization_scheme for n, m in model.named_modules() if n.endswith("_proj")}
    layers = compressor.quantization_compressor.decompress(out, names_to_scheme=schemes)
    return {name: parts["weight"] for name, parts in layers}


def modelopt(floats, out, recipe):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    save_floats(floats, "llama")
    model = AutoModelForCausalLM.from_pretrained(floats)
    settings = copy.deepcopy(getattr(quantization, recipe))
    quantization.quantize(model, settings, lambda model: model(tokens(16, 64)))
    export_hf_checkpoint(model, export_dir=out)
    saved, weights = load_file(Path(out, "model.safetensors")), {}
    for name in (key.removesuffix(".weight_scale") for key in saved if key.endswith("ht_scale")):
        values, scale = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
        if values.dtype != torch.uint8:
            weights[name] = from_quantized_weight(values, scale, "fp8", torch.float32)
            continue
        shape = torch.Size((len(values), 2 * values.shape[1]))
        weights[name] = NVFP4QTensor(shape, torch.float32, values).dequantize(
            scale=scale, double_scale=saved[f"{name}.weight_scale_2"], block_sizes={-1: 16}
        )
    return weights


WRITERS = {
    "gptq-v1": partial(
        gptqmodel, model_type="llama", bits=4, group_size=64, sym=False, desc_act=True,
        dynamic={r"+:.*up_proj": dict(bits=8, group_size=32), r"-:.*v_proj": {}}),
    "gptq-v2": partial(
        gptqmodel, model_type="qwen2", bits=8, group_size=-1, sym=False, desc_act=False,
        act_group_aware=False, format="gptq_v2",
        dynamic={r"+:.*mlp": dict(bits=4, group_size=32, sym=True)}),
    "gptq-experts": partial(
        gptqmodel, model_type="qwen3_moe", sizes=MIXTURE, bits=4, group_size=32, desc_act=True),
    "awq": autoawq,
    "actorder": llmcompressor,
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
}  # fmt: skip


def main(name):
    torch.manual_seed(0)
    folder = Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as floats, tempfile.TemporaryDirectory() as out:
        weights = WRITERS[name](floats, out)
        folder.mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(Path(out, file), folder / file)
        saved, plain = load_file(folder / "model.safetensors"), Path(floats, "model.safetensors")
        weights = {f"{layer}.weight": each.contiguous() for layer, each in weights.items()}
        tensors = {key: (saved | weights)[key].float() for key in load_file(plain)}
        save_file(tensors, plain, {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(floats, torch_dtype=torch.float32)
        ids = tokens(2, 14)
        expected = dict(input_ids=ids, logits=model(ids).logits.detach())
        save_file(expected, folder / "expected.tensors")


if __name__ == "__main__":
    main(sys.argv[1])
