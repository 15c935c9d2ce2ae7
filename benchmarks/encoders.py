"""An embedding model and a speech model, with their real weights, beside other engines.

    python benchmarks/encoders.py [--speech FOLDER]

Each of its WAV files has up to 30 s of speech, as one channel of 16 bits at 16 kHz. The first by
name is timed.
"""

import argparse
import functools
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
Transcriber = Callable[[torch.Tensor], Any]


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


def _ctranslate2(prompt: list[int]) -> Transcriber:
    if not (folder := file_for("whisper-base-ctranslate2")).exists():
        ctranslate2.converters.TransformersConverter(WHISPER).convert(str(folder))
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=THREADS)
    stored = ctranslate2.StorageView.from_array
    return lambda x: model.generate(stored(x.numpy()), [prompt], beam_size=1)[0].sequences_ids[0]


def _exported(prompt: list[int], **options: Any) -> Transcriber:
    if not (path := file_for("whisper-base-f16.pt2")).exists():
        command("export", WHISPER, "-o", path, "--dtype", "float16")
    model = tensorweld.load(path, threads=THREADS, **options)
    return lambda x: model.generate(x, decoder_input_ids=prompt, max_new_tokens=440)[0]


def _in_transformers(dtype: torch.dtype, options: dict[str, Any] | None) -> Transcriber:
    model: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=dtype)
    model = model if options is None else tensorweld.compile(model, **options)
    return lambda x: model.generate(x.to(dtype), language="en", task="transcribe")[0]


def _features(reader: Any, path: Path) -> Any:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, SAMPLE_RATE):
            raise SystemExit(f"{path} is not one channel of 16 bits at 16 kHz")
        sound = np.frombuffer(file.readframes(30 * SAMPLE_RATE), np.int16) / 32768
    return reader(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features


def speech(folder: Path, rounds: int) -> None:
    reader: Any = WhisperProcessor.from_pretrained(WHISPER)
    clips = [_features(reader, path) for path in sorted(folder.glob("*.wav"))]
    if not clips:
        raise SystemExit(f"{folder} is no folder with WAV files")
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = reader.tokenizer.convert_tokens_to_ids(start)
    engines = {
        "PyTorch, fp32": _in_transformers(torch.float32, None),
        "CTranslate2, int8": _ctranslate2(prompt),
        "tensorweld, fp32": _in_transformers(torch.float32, {}),
        "tensorweld, int8 on f16": _in_transformers(torch.float16, {"quantize": "int8"}),
        "tensorweld, f16, exported": _exported(prompt),
        "The last row, with `quantize_head`": _exported(
            prompt, quantize="int8", quantize_head=True
        ),
        "tensorweld, int8 on f16, exported": _exported(prompt, quantize="int8"),
    }
    works = {name: functools.partial(engine, clips[0]) for name, engine in engines.items()}
    seconds = in_turns(works, rounds)[1]
    texts = {
        name: [reader.decode(engine(clip), skip_special_tokens=True) for clip in clips]
        for name, engine in engines.items()
    }

    def agreement(own: list[str]) -> str:
        same = [text == exact for text, exact in zip(own, texts["PyTorch, fp32"], strict=True)]
        return f"{'yes' if same[0] else 'no'}; {sum(same)} of {len(same)}"

    notes = {name: agreement(own) for name, own in texts.items()}
    show("Same transcript: of the timed clip; of all", seconds, notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, metavar="FOLDER", help="times that, and not MiniLM")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    if arguments.speech:
        speech(arguments.speech, arguments.rounds)
    else:
        embeddings(arguments.rounds)


if __name__ == "__main__":
    main()
