"""`tensorweld compare`: the size, accuracy and speed of quantisation schemes on one model."""

import argparse
import json
from typing import Any

from .. import _native
from .._options import option_pairs, torch_dtype_name
from .._versions import quieten_transformers
from .flags import (
    add_dtype,
    add_hub_flags,
    checkpoint_of,
    needs_calibration,
    number_in,
    split_options,
    takes_calibration,
)

_MOST_WINDOWS = 10_000
_CHARACTERS_PER_WINDOW = 512 * 32  # far more than any text needs; the rest of a file is not read
_DEFAULT_TEXT = "Python's language reference"

_COLUMNS = {
    "Bits per weight": ("bits_per_weight", ".2f"),
    "KL": ("kl", ".4f"),
    "Top-1": ("top1", ".1%"),
    "Perplexity": ("perplexity", ".2f"),
    "Prefill": ("prefill", ".0f"),
    "Decode": ("decode", ".1f"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorweld compare",
        description="Measure a model without quantisation and with each scheme: its size, how far "
        "its predictions are from those in fp32, and its speed.",
        epilog="The compiler's options are flags too, such as --threads 4. A setting such as "
        "--group-size 32\ngoes to those of the schemes that take it.\n\nexample:\n"
        "  tensorweld compare HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8,int4",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--quantize", required=True, action="append", metavar="A,B,...", help="the schemes")
    add("--text", metavar="FILE", help=f"UTF-8 text to predict; by default {_DEFAULT_TEXT}")
    add("--windows", type=number_in(int, 1, _MOST_WINDOWS), default=8, metavar="N",
        help="how many windows of 512 tokens to measure on; by default 8")  # fmt: skip
    add("--runs", type=number_in(int, 0), default=5, metavar="N",
        help="the timed runs of each; by default 5, and 0 leaves speed out")  # fmt: skip
    add("--calibration", metavar="FILE", help="other typical text, for w8a8_static and int4")
    add("--json", action="store_true", help="print one JSON object")
    add_dtype(parser)
    add_hub_flags(parser)
    return parser


def _refusal(options: dict[str, Any]) -> str | None:
    try:
        _native.create_engine(option_pairs(options))
    except _native.OptionError as error:
        return str(error)
    return None


def _settings(
    parser: argparse.ArgumentParser, given: list[str], options: dict[str, Any]
) -> list[dict[str, Any]]:
    """The options of each row, of which the first is without quantisation."""
    names = [name.strip() for each in given for name in each.split(",")]
    if not all(names):
        parser.error("--quantize has an empty name")
    schemes = [{"quantize": [name]} for name in dict.fromkeys(names) if name != "none"]
    for scheme in schemes:
        if refusal := _refusal(scheme):
            parser.error(refusal)
    rows: list[dict[str, Any]] = [{}, *schemes]
    taken = [dict(row) for row in rows]
    for key, value in sorted(options.items()):
        refusals = [_refusal(row | {key: value}) for row in rows]
        if all(refusals):
            parser.error(str(refusals[-1]))
        for row, refusal in zip(taken, refusals, strict=True):
            row |= {} if refusal else {key: value}
    for row in taken:
        if refusal := _refusal(row):
            parser.error(refusal)
    return taken


def _calibrated(
    parser: argparse.ArgumentParser, settings: list[dict[str, Any]], has_text: bool
) -> list[bool]:
    """Whether each row gets the text of --calibration."""
    if any(map(needs_calibration, settings)) and not has_text:
        parser.error("w8a8_static needs --calibration FILE")
    calibrated = [has_text and takes_calibration(row) for row in settings]
    if has_text and not any(calibrated):
        parser.error("none of these schemes takes --calibration")
    return calibrated


def _read_text(path: str, most: int = -1) -> str:
    """Without an editor's byte-order mark and carriage returns."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(most)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16
        raise ValueError(f"{path} is not UTF-8 text")
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text


def _default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _table(result: dict[str, Any]) -> str:
    rows = result["rows"]
    is_timed = rows[0]["prefill"] is not None
    columns = dict(list(_COLUMNS.items())[: None if is_timed else -2])
    lines = [["Scheme", "MB", *columns]]
    for row in rows:
        name = result["dtype"] if row["scheme"] == "none" else row["scheme"]
        settings = [f"{key}={value}" for key, value in row["settings"].items()]
        cells = ["-" if row[key] is None else format(row[key], f) for key, f in columns.values()]
        lines.append([" ".join([name, *settings]), f"{row['packed_bytes'] / 1e6:.1f}", *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    ]
    perplexity = result["reference_perplexity"]
    notes = [
        f"KL and top-1 are against fp32, whose perplexity is {perplexity or float('nan'):.2f}.",
        f"The text is {result['windows']} x {result['window_tokens']} tokens of {result['text']}.",
    ]
    if is_timed:
        notes.append(
            f"Speeds are in tokens per second (threads: {result['threads']}, kernels: "
            f"{result['kernel_set']})."
        )
    return "\n".join([*table, "", *notes])


def compare(words: list[str]) -> int:
    parser = _parser()
    arguments, options = split_options(parser, words)
    settings = _settings(parser, arguments.quantize, options)
    calibrated = _calibrated(parser, settings, bool(arguments.calibration))
    most = (arguments.windows + 1) * _CHARACTERS_PER_WINDOW
    content = _default_text() if arguments.text is None else _read_text(arguments.text, most)
    typical = _read_text(arguments.calibration) if arguments.calibration else None

    quieten_transformers()  # imported only here, so that help and mistakes of usage come at once
    from .._compare import comparison

    result = comparison.compare(
        checkpoint_of(arguments.model, arguments),
        torch_dtype_name(arguments.dtype),
        list(map(comparison.Setting, settings, calibrated)),
        comparison.Text(arguments.text or _DEFAULT_TEXT, content),
        calibration=comparison.Text(arguments.calibration, typical) if typical else None,
        window_count=arguments.windows,
        rounds=arguments.runs,
    )
    for row, own in zip(result["rows"], settings, strict=True):
        keys = sorted(own.keys() - settings[0].keys() - {"quantize"})
        row["settings"] = {key: ",".join(own[key]) for key in keys}
    print(json.dumps(result, indent=2) if arguments.json else _table(result))
    return 0
