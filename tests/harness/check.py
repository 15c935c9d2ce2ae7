"""Runs lm-eval's harness on the two tasks in this folder: in eager PyTorch, compiled, and compiled
with each scheme that is given. `make test-harness` installs the harness and runs this.

The questions are model-written, and serve only to compare the engines.
"""

import sys
from typing import NamedTuple

import lm_eval
import tensorweld
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4  # the prompts differ in length, and the last batch is short


class Outcome(NamedTuple):
    accuracy: float
    loglikelihoods: torch.Tensor  # of each question's choices
    answers: list[str]
    named: int  # how many of them name the right choice


def in_process(model):
    return HFLM(model, tokenizer=NAME, batch_size=BATCH)


def evaluate(client) -> Outcome:
    found = lm_eval.simple_evaluate(
        client,
        tasks=["choose", "answer"],
        task_manager=TaskManager(include_path="tests/harness", include_defaults=False),
        bootstrap_iters=0,
    )
    samples = found["samples"]
    return Outcome(
        found["results"]["choose"]["acc,none"],
        torch.tensor([[each[0] for each in row["filtered_resps"]] for row in samples["choose"]]),
        [row["filtered_resps"][0] for row in samples["answer"]],
        sum(row["target"].lower() in row["filtered_resps"][0].lower() for row in samples["answer"]),
    )


def main(schemes):
    eager = evaluate(in_process(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)))
    print(f"eager fp32: accuracy {eager.accuracy:.2f}, {eager.answers}")
    for scheme in [None, *schemes]:
        model = tensorweld.from_pretrained(
            NAME, dtype="auto" if scheme else "float32", quantize=scheme
        )
        ours = evaluate(in_process(model))
        errors = (ours.loglikelihoods - eager.loglikelihoods).abs()
        same = sum(a == b for a, b in zip(ours.answers, eager.answers, strict=True))
        print(
            f"{scheme or 'compiled fp32'}: accuracy {ours.accuracy:.2f}; log-likelihoods differ by "
            f"{errors.mean():.5f} on average, and {errors.max():.5f} at most; {same} of "
            f"{len(eager.answers)} answers are the same"
        )
        facts = tensorweld.stats(model)
        assert facts.packed_bytes and not facts.left_fast_path, facts
        if scheme:  # padding that leaked, or a shifted position, would cost many nats
            assert 0 < errors.mean() < 1 and abs(ours.accuracy - eager.accuracy) < 0.25
            assert ours.named >= eager.named - 2, ours.answers
        else:
            assert errors.max() < 1e-3 and ours.answers == eager.answers


if __name__ == "__main__":
    main(sys.argv[1:])
