"""Servers in processes of their own, and a light load on them. Clients share the servers' cores."""

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from exported import FOLDER
from llama_bench import HUGE_PAGES

_numbers = random.Random(0)

_PATIENCE = 120  # seconds; ik_llama.cpp's server can leave a request unanswered


def fresh_prompt(length: int) -> list[int]:
    """No server has seen it."""
    return [_numbers.randrange(1000, 40000) for _ in range(length)]


def _is_ready(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def running(*words: object) -> Iterator[int]:
    """Gives the server's port. Paths must be absolute: it runs where its log may lie."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [*map(str, words), "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    env = os.environ | HUGE_PAGES
    FOLDER.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(line, stdout=quiet, stderr=quiet, env=env, cwd=FOLDER) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"this has ended: {' '.join(line)}")
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def stream(port: int, prompt: Sequence[int], count: int) -> tuple[float, float]:
    """The seconds until a greedy answer's first token, and until its last."""
    body: dict[str, object] = dict(
        prompt=prompt, max_tokens=count, temperature=0, ignore_eos=True, stream=True
    )
    body["stream_options"] = {"include_usage": True}
    start, first = time.perf_counter(), 0.0
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
    ) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        response, text = connection.getresponse(), b""
        while part := response.read1():
            first = first or time.perf_counter() - start
            text += part
    if response.status != 200 or b'"completion_tokens":%d,' % count not in text:
        raise RuntimeError(f"the answer is not whole: {text[-500:]!r}")
    return first, time.perf_counter() - start


def total_speed(port: int, clients: int, prompt: int, count: int) -> float:
    """The tokens of all answers in a second, with the time for the prompts."""
    prompts = [fresh_prompt(prompt) for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda each: stream(port, each, count), prompts))
    return clients * count / (time.perf_counter() - start)
