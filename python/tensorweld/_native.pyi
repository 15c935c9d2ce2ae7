from collections.abc import Callable
from typing import NewType, TypeAlias

EngineHandle = NewType("EngineHandle", object)
ProgramHandle = NewType("ProgramHandle", object)

# Memory, dtype, shape, strides, and the input that the memory lies in or -1.
LentTensor: TypeAlias = tuple[memoryview, int, tuple[int, ...], tuple[int, ...], int]

# The call's number, its operands, its integers, and the results to fill.
ForeignCallback: TypeAlias = Callable[
    [int, tuple[LentTensor, ...], tuple[int, ...], tuple[LentTensor, ...]], None
]

class OptionError(ValueError): ...

def build_facts() -> tuple[str, list[str], list[str]]: ...
def create_engine(options: list[tuple[bytes, bytes]], /) -> EngineHandle: ...
def engine_facts(engine: EngineHandle, /) -> tuple[str, int, int, int]: ...
def release_weights(engine: EngineHandle, identity: int, /) -> None: ...
def calibrate(engine: EngineHandle, calibrating: bool, /) -> None: ...
def input_use(program: ProgramHandle, index: int, /) -> int: ...
def compile(engine: EngineHandle, text: str, /) -> tuple[ProgramHandle, int, bool]: ...
def report(program: ProgramHandle, tokens: int, /) -> str: ...
def describe(
    address: int,
    dtype: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    identity: int = 0,
    version: int = 0,
    /,
) -> bytes: ...
def describe_outputs(
    program: ProgramHandle, inputs: bytes, count: int, /
) -> tuple[list[tuple[int, tuple[int, ...]]], int]: ...
def openmp_entry() -> int: ...
def run(
    program: ProgramHandle,
    inputs: bytes,
    outputs: bytes,
    callback: ForeignCallback | None,
    openmp: int,
    /,
) -> None: ...
