"""The package installs beside old versions, since rewriting needs little of PyTorch and none of
Transformers. What needs more says so when it is used."""

import re
import sys

_LEAST = {"tokenizers": (0, 22), "torch": (2, 13), "transformers": (5, 17)}


def require(package: str, purpose: str) -> None:
    """Raises an ImportError that says what to install."""
    try:
        __import__(package)
        found = str(sys.modules[package].__version__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        found = "none"
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _LEAST[package]:
        wanted = ".".join(map(str, _LEAST[package]))
        raise ImportError(
            f"{purpose} needs {package} {wanted} or newer, and {found} is installed: "
            f"pip install '{package}>={wanted}'",
            name=package,
        )


def require_for_models() -> None:
    for package in ("torch", "transformers"):
        require(package, "running a Transformers model")


def quieten_transformers() -> None:
    require_for_models()
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
