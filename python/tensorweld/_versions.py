"""The package installs beside old versions, since rewriting needs little of PyTorch and none of
Transformers. What needs more says so when it is used."""

import re
import sys

_LEAST = {"tokenizers": (0, 22), "torch": (2, 13), "transformers": (5, 17)}
_NEWEST_TOKEN_LOOP = (5, 17)  # of Transformers, whose private methods ours calls


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require(package: str, purpose: str) -> None:
    """Raises an ImportError that says what to install."""
    try:
        __import__(package)
        found = str(sys.modules[package].__version__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        found = "none"
    if _release(found) < _LEAST[package]:
        wanted = ".".join(map(str, _LEAST[package]))
        raise ImportError(
            f"{purpose} needs {package} {wanted} or newer, and {found} is installed: "
            f"pip install '{package}>={wanted}'",
            name=package,
        )


def require_for_models() -> None:
    for package in ("torch", "transformers"):
        require(package, "running a Transformers model")


def has_known_token_loop() -> bool:
    require_for_models()
    return _release(sys.modules["transformers"].__version__) <= _NEWEST_TOKEN_LOOP


def quieten_transformers() -> None:
    require_for_models()
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
