"""Many clients on one server for a long time, with bad requests and dropped connections among them.

Every answer must come, and equal the one that its request had alone. Once the KV cache is full, the
server's memory must not grow.
"""

import argparse
import collections
import random
import re
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

sys.path.append(str(Path(__file__).parents[1] / "python"))
from serving import serving

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a violin", "winter", "bread", "a fox", "the moon", "trains", "a garden"]
SCHEMA = {
    "type": "object",
    "properties": {"is_large": {"type": "boolean"}},
    "additionalProperties": False,
}
MISTAKES = [
    {"temperature": 9},
    {"colour": "red"},
    {"max_tokens": 10**6},
    {"logit_bias": {"999999": 1}},
]
MOST_GROWTH = 1.02


def invent(numbers):
    system = "Answer in few words. " * numbers.choice([1, 1, 16])
    question = f"Tell me about {numbers.choice(TOPICS)} and {numbers.choice(TOPICS)}."
    fields = dict(
        model=NAME,
        messages=[{"role": "system", "content": system}, {"role": "user", "content": question}],
        max_tokens=numbers.randint(1, 40),
        temperature=numbers.choice([0, 0.8]),
        seed=numbers.randrange(1000),
        logprobs=numbers.random() < 0.2,
    )
    if numbers.random() < 0.1:
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": SCHEMA},
        }
    return fields


def resident_mb(process):
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3
    )


def act(create, numbers, known):
    """Returns what it did."""
    fields, wanted = numbers.choice(known)
    salt = {"cache_salt": str(numbers.randrange(8))}
    kind = numbers.choices(["whole", "streamed", "dropped", "bad"], [4, 4, 1, 1])[0]
    if kind == "whole":
        assert create(**fields, extra_body=salt).choices[0].message.content == wanted
    elif kind == "streamed":
        chunks = create(**fields, stream=True, extra_body=salt)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == wanted
    elif kind == "dropped":
        with create(**fields | {"max_tokens": 500}, stream=True) as chunks:
            if numbers.random() < 0.5:
                next(chunks)
    else:
        try:
            create(**fields, extra_body=numbers.choice(MISTAKES))
        except openai.BadRequestError:
            return kind
        raise AssertionError("a bad request was taken")
    return kind


def soak(server, clients, seconds):
    create, numbers = server.client.chat.completions.create, random.Random(0)
    requests = [invent(numbers) for _ in range(60)]
    known = [(fields, create(**fields).choices[0].message.content) for fields in requests]
    over, sizes = threading.Event(), []

    def client(seed):
        own = random.Random(seed)
        return collections.Counter(act(create, own, known) for _ in iter(over.is_set, True))

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, seed) for seed in range(clients)]
        for _ in range(40):
            time.sleep(seconds / 40)
            sizes.append(resident_mb(server.process))
        over.set()
        counts = sum((each.result() for each in futures), collections.Counter())
    early, late = statistics.median(sizes[10:20]), statistics.median(sizes[30:])
    print(f"{dict(counts)}; {server.metric('preemptions_total'):.0f} preemptions")
    print(f"{early:.0f} MB in the second quarter, and {late:.0f} MB in the last")
    time.sleep(2)
    assert server.metric("kv_cache_used_bytes") == 0 and late < MOST_GROWTH * early


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    usual = ["--quantize", "int8", "--speculate", "lookup", "--kv-cache-bytes", "100MB"]
    with serving(NAME, *usual, "--max-model-len", 1024, *flags) as running:
        soak(running, arguments.clients, 60 * arguments.minutes)
