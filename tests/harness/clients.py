"""Runs lm-eval and guidellm against a real server. `make test-clients` installs them."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from lm_eval.models.openai_completions import LocalCompletionsAPI
from transformers import AutoModelForCausalLM

from check import NAME, evaluate, in_process

sys.path.append(str(Path(__file__).parents[1] / "python"))
from serving import serving

REQUESTS, NEW_TOKENS = 24, 32


def check_lm_eval(url):
    client = LocalCompletionsAPI(model=NAME, base_url=f"{url}/v1/completions", batch_size=4)
    ours = evaluate(client)
    eager = evaluate(in_process(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)))
    error = (ours.loglikelihoods - eager.loglikelihoods).abs().max()
    print(
        f"lm-eval: accuracy {ours.accuracy:.2f}; log-likelihoods are within {error:.5f} of eager's"
    )
    assert error < 1e-3 and ours.answers == eager.answers


def check_guidellm(program, url):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        flags = [
            f"--backend=kind=openai_http,target={url}",
            "--profile=kind=concurrent,streams=8",
            f"--constraint=kind=max_requests,count={REQUESTS}",
            f"--data=kind=synthetic_text,prompt_tokens=32,output_tokens={NEW_TOKENS}",
            f"--output=kind=json,path={report}",
        ]
        subprocess.run([program, "run", "--disable-progress", *flags], check=True, cwd=folder)
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    counts = [each["output_tokens"] for each in requests["successful"]]
    print(f"guidellm: {len(counts)} requests succeeded, and {len(requests['errored'])} failed")
    assert counts == [NEW_TOKENS] * REQUESTS and not requests["errored"]


if __name__ == "__main__":
    with serving(NAME, "--dtype", "fp32") as server:
        check_lm_eval(server.url)
        check_guidellm(Path(sys.argv[1]).absolute(), server.url)
