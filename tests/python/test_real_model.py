"""Real weights: SmolLM2-135M-Instruct, which these tests download (270 MB)."""

import subprocess
import sys

import pytest
import tensorweld
import torch
from models import logits_by_step, rms_error
from transformers import AutoModelForCausalLM, AutoTokenizer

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
