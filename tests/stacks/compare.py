"""Runs tensorweld's passes beside those of a real TensorCast or vllm-ascend, and prints what each
fused. It exits with 1 if ours fall short. docs/stacks.md says what to install."""

import argparse
import importlib
import importlib.util
import logging
import sys
import warnings
from pathlib import Path


def _parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="the folder that holds tensor_cast or vllm_ascend")
    add("--layers", type=int, help="of each model: 2 by default, and 64 with --time")
    add(
        "--record", type=Path, metavar="FOLDER", help="write schemas and small graphs for the tests"
    )
    add("--only", default="", metavar="TEXT", help="only the cases whose names have it")
    add("--experts", type=int, default=16, help="TensorCast: of the mixture of experts, 8 or more")
    add("--tests", action="store_true", help="TensorCast: run its pattern tests with ours in place")
    add("--time", action="store_true", help="vllm-ascend: time both managers")
    add("--torch-npu", type=Path, metavar="FOLDER", help="vllm-ascend: torch_npu, if not installed")
    arguments = parser.parse_args()
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("--layers must be 1 or more")
    source = arguments.source.resolve()
    if (source / "tensor_cast").is_dir():
        return "tensor_cast", source, arguments
    if not (source / "vllm_ascend").is_dir():
        parser.error(f"{source} holds neither tensor_cast nor vllm_ascend")
    installed = importlib.util.find_spec("torch_npu")
    places = [arguments.torch_npu] if arguments.torch_npu else [source / "torch_npu"]
    places += [Path(installed.origin).parent] if installed and not arguments.torch_npu else []
    arguments.torch_npu = next((each for each in places if (each / "op_plugin").is_dir()), None)
    if arguments.torch_npu is None:
        parser.error("torch-npu's schemas are needed: give the folder torch_npu with --torch-npu")
    return "vllm_ascend", source, arguments


if __name__ == "__main__":
    stack, source, arguments = _parse()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(not importlib.import_module(f"against_{stack}").main(source, arguments))
