"""An embedding model and a speech model, with their real weights, beside other engines.

    python benchmarks/encoders.py [--speech FILE.wav]

The file has up to 30 s of speech, as one channel of 16 bits at 16 kHz.
"""

import argparse
import random
import re
import time
import wave
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime
import openvino
import tensorweld
import torch
from exported import command, file_for
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from timing import median_ratio, processor
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-base"
SENTENCES, SAMPLE_RATE = 512, 16000
THREADS = torch.get_num_threads()

Work = Callable[[], Any]


def in_turns(works: Mapping[str, Work], rounds: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """What each gives, in a round that compiles and warms, and then its seconds in each."""
    results = {name: work() for name, work in works.items()}
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            time.sleep(0.5)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return results, seconds


def show(heading: str, seconds: Mapping[str, list[float]], notes: Mapping[str, str]) -> None:
    print(f"| Engine | Seconds | Over the last row's | {heading} |\n|---|--:|--:|--:|")
    *_, last = seconds.values()
    for name, own in seconds.items():
        ratio = median_ratio(own, last)
        print(f"| {name} | {np.median(own):.2f} | {ratio:.2f} | {notes[name]} |")


def _with_network(run: Callable[[dict[str, Any]], Any]) -> Any:
    """sentence-transformers, with another engine in the place of its network."""

    def forward(input_ids: Any, attention_mask: Any, token_type_ids: Any, **_: Any) -> Any:
        given = dict(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        states = run({name: each.numpy() for name, each in given.items()})
        hidden: Any = torch.from_numpy(states)
        return BaseModelOutput(last_hidden_state=hidden)

    model = SentenceTransformer(MINILM)
    model[0].model.forward = forward
    return model


def _peers(file: str) -> tuple[Any, Any]:
    path, options = hf_hub_download(MINILM_ONNX, f"onnx/{file}"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    network = openvino.compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": THREADS})
    return _with_network(lambda x: session.run(None, x)[0]), _with_network(lambda x: network(x)[0])


def embeddings(rounds: int) -> None:
    prose = " ".join(" ".join(topics.values()).split())
    texts = random.Random(0).sample(re.findall(r"[A-Z][^.]{10,600}\.", prose), SENTENCES)
    models = {"PyTorch, fp32": SentenceTransformer(MINILM)}
    models["ONNX Runtime, fp32"], models["OpenVINO, fp32"] = _peers("model.onnx")
    models["ONNX Runtime, int8"], models["OpenVINO, int8"] = _peers("model_quantized.onnx")
    models["tensorweld, fp32"] = tensorweld.compile(SentenceTransformer(MINILM))
    models["tensorweld, int8"] = tensorweld.compile(SentenceTransformer(MINILM), quantize="int8")
    works = {name: lambda model=model: model.encode(texts) for name, model in models.items()}
    results, seconds = in_turns(works, rounds)
    exact = results["PyTorch, fp32"]
    cosines = {name: f"{(each * exact).sum(1).min():.4f}" for name, each in results.items()}
    show("Least cosine to fp32", seconds, cosines)


def _ctranslate2(features: Any, prompt: list[int]) -> Work:
    if not (folder := file_for("whisper-base-ctranslate2")).exists():
        ctranslate2.converters.TransformersConverter(WHISPER).convert(str(folder))
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=THREADS)
    stored = ctranslate2.StorageView.from_array(features.numpy())
    return lambda: model.generate(stored, [prompt], beam_size=1)[0].sequences_ids[0]


def _exported(features: Any, prompt: list[int]) -> Work:
    if not (path := file_for("whisper-base-f16.pt2")).exists():
        command("export", WHISPER, "-o", path, "--dtype", "float16")
    model = tensorweld.load(path, threads=THREADS, quantize="int8")
    return lambda: model.generate(features, decoder_input_ids=prompt, max_new_tokens=440)[0]


def speech(path: Path, rounds: int) -> None:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, SAMPLE_RATE):
            raise SystemExit(f"{path} is not one channel of 16 bits at 16 kHz")
        sound = np.frombuffer(file.readframes(30 * SAMPLE_RATE), np.int16) / 32768
    reader: Any = WhisperProcessor.from_pretrained(WHISPER)
    features = reader(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = reader.tokenizer.convert_tokens_to_ids(start)

    def transcribing(dtype: torch.dtype, options: dict[str, Any] | None) -> Work:
        model: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=dtype)
        model = model if options is None else tensorweld.compile(model, **options)
        return lambda: model.generate(features.to(dtype), language="en", task="transcribe")[0]

    works = {
        "PyTorch, fp32": transcribing(torch.float32, None),
        "CTranslate2, int8": _ctranslate2(features, prompt),
        "tensorweld, fp32": transcribing(torch.float32, {}),
        "tensorweld, int8": transcribing(torch.float32, {"quantize": "int8"}),
        "tensorweld, int8 on f16": transcribing(torch.float16, {"quantize": "int8"}),
        "tensorweld, int8 on f16, exported": _exported(features, prompt),
    }
    results, seconds = in_turns(works, rounds)
    texts = {name: reader.decode(each, skip_special_tokens=True) for name, each in results.items()}
    print(f"{len(sound) / SAMPLE_RATE:.0f} s, {len(results['PyTorch, fp32'])} tokens")
    same = {name: "yes" if text == texts["PyTorch, fp32"] else "no" for name, text in texts.items()}
    show("Same transcript", seconds, same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, metavar="FILE", help="times that, and not MiniLM")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    if arguments.speech:
        speech(arguments.speech, arguments.rounds)
    else:
        embeddings(arguments.rounds)


if __name__ == "__main__":
    main()
