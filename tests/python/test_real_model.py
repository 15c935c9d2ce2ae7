"""Real weights, which these tests download: SmolLM2-135M-Instruct, GPT-2 and MiniLM (910 MB)."""

import subprocess
import sys

import pytest
import tensorweld
import torch
from models import logits_by_step, rms_error
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module")
def eager_answer():
    """The prompt, and the prompt with eager mode's 64 greedy tokens in fp32."""
    messages = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )["input_ids"]
    answer = load(torch.float32).generate(prompt, max_new_tokens=64, do_sample=False)
    assert answer.shape[1] == prompt.shape[1] + 64
    return prompt, answer


def load(dtype):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).requires_grad_(False)


def test_fp32_gives_eagers_tokens(eager_answer):
    prompt, answer = eager_answer
    fast = tensorweld.from_pretrained(NAME, dtype=torch.float32)
    assert torch.equal(fast.generate(prompt, max_new_tokens=64, do_sample=False), answer)


def test_bf16_is_as_close_to_fp32_as_eager(eager_answer):
    prompt, answer = eager_answer
    exact = load(torch.float32)(answer).logits.split([prompt.shape[1], 64], 1)
    model = load(torch.bfloat16)
    eager = logits_by_step(model, answer, prompt.shape[1])
    ours = logits_by_step(tensorweld.compile(model), answer, prompt.shape[1])
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        assert rms_error(got, want) <= 1.5 * rms_error(theirs, want)
        assert (got - want).abs().max() <= 1.5 * (theirs - want).abs().max()


def test_the_command_answers_without_fallbacks():
    command = [sys.executable, "-m", "tensorweld", "generate", NAME, QUESTION]
    done = subprocess.run([*command, "--max-new-tokens=64"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "light" in done.stdout and "<|im_" not in done.stdout
    assert "fallbacks: none" in done.stderr and "59 add_rms_norm2" in done.stderr


def test_gpt2_gives_eagers_logits_and_tokens():
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    prompt = AutoTokenizer.from_pretrained(name)(QUESTION, return_tensors="pt")
    with tensorweld._report.recording() as report:
        ours = tensorweld.compile(model).generate(
            **prompt, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
        )
    eager = model.generate(
        **prompt, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
    )
    assert torch.equal(ours.sequences, eager.sequences)
    exact = model.double()(ours.sequences[:, :-1]).logits[:, -16:]
    errors = [rms_error(torch.stack(each.logits, 1), exact) for each in (ours, eager)]
    assert errors[0] <= 1.5 * errors[1]
    assert not report.fallbacks and report.fired["gelu.tanh"] == 12, report


def test_minilm_gives_eagers_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name).requires_grad_(False)
    texts = [QUESTION, "Air scatters short wavelengths of light more than long ones."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with tensorweld._report.recording() as report:
        ours = tensorweld.compile(model)(**batch)
    torch.testing.assert_close(ours.to_tuple(), model(**batch).to_tuple(), rtol=1e-5, atol=1e-5)
    assert not report.fallbacks and report.formed["add_layer_norm"] >= 12, report
