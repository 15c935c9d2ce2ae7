"""A real server in a process of its own."""

import contextlib
import re
import subprocess
import sys

import openai
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, url, key):
        self.process, self.url = process, url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)
        self.http = self.client._client

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get(f"{self.url}/metrics").text)
        return sum(s.value for f in families for s in f.samples if s.name == f"tensorweld_{name}")


@contextlib.contextmanager
def serving(model, *flags, key="none", launcher=()):
    words = [sys.executable, *launcher, "-m", "tensorweld", "serve", model, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"serving .* at (\S+)\n", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield Server(process, found[1], key)
            process.terminate()
            said = process.communicate(timeout=120)[1]
            assert launcher or (process.returncode, said) == (0, "")
        finally:
            process.terminate()
