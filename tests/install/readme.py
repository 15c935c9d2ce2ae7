"""Runs the code blocks of README.md, on a package that was built without the optional libraries."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import manual
import tensorweld


def main():
    for module in Path(tensorweld.__file__).parent.glob("*.so"):
        linked = subprocess.check_output(["ldd", module], text=True)
        assert not re.search(r"lib(jansson|zip|z|deflate|hwloc|mpi)\.", linked), linked

    transcript, _ = manual.run(manual.ROOT / "README.md")
    print(transcript)
    assert transcript.count("capital of France is Paris") == 2  # from the name, and from the file
    assert " ms" in transcript and "add_rms_norm" in transcript


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
