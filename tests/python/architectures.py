"""Holds the miniature of each causal language model against eager PyTorch.

    python tests/python/architectures.py [NAME ...] [--table docs/models.md]

prints a row for each, or for all, and with --table puts those rows into that page's table.
"""

import argparse
import gc
import re
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tensorweld
import torch
import transformers
from miniatures import NAMES, NOT_RUN, build
from models import tokens
from tensorweld._export import archive
from tensorweld._export.differences import try_fixed_cache
from tensorweld._export.extra_files import extra_files
from tensorweld._export.step import Step
from tensorweld._report import recording

SAME_IN_FP32 = 2e-5  # of the logits' greatest magnitude

FUSIONS = {
    "norm": ("rms_norm", "layer_norm"),
    "add + norm": ("add_rms_norm", "add_rms_norm2", "add_layer_norm", "add_layer_norm2"),
    "RoPE": ("rope",),
    "attention": ("attention",),
    "gate": ("swiglu",),
    "experts": ("grouped_linear",),
    "convolution": ("causal_conv",),
    "scan": ("selective_scan",),
    "delta rule": ("gated_delta_rule",),
}


def generated(model, padding=3):
    """The logits of four greedy steps, for two prompts of which one is padded."""
    mask = (torch.arange(10) >= torch.tensor([[0], [padding]])).long()
    output = model.generate(
        tokens(2, 10), attention_mask=mask, do_sample=False, max_new_tokens=4, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True, forced_eos_token_id=None,
    )  # fmt: skip
    return torch.stack(output.logits)


def error_of(got, want):
    return ((got - want).abs().max() / want.abs().max()).item()


def export(model, path):
    step = Step(model)
    try_fixed_cache(model, step)
    archive.save(archive.exported_program(model, step), extra_files(model, step, None), str(path))


def exported_error(model, want):
    """Of the first prompt, or 1 if other tokens follow it. Also why it is unpaged."""
    with tempfile.TemporaryDirectory() as folder:
        export(model, f"{folder}/model.pt2")
        loaded = tensorweld.load(f"{folder}/model.pt2")
        prompt, chosen = tokens(2, 10)[0].tolist(), want[:, 0].argmax(-1).tolist()
        answer = loaded.generate(prompt, max_new_tokens=4, eos_token_id=None, do_sample=False,
                                 forced_eos_token_id=None)  # fmt: skip
        error = error_of(torch.tensor(loaded.logits(prompt)), want[0, 0])
        error = error if answer[10:] == chosen else 1
        return error, loaded.stats().unpaged_reason


@dataclass
class Outcome:
    error: (
        float | None
    )  # the greatest difference from eager's logits, over their greatest magnitude
    graphs: int
    formed: Counter
    fallbacks: Counter
    reason: str = ""  # for which it is not one graph, or is not exported
    exported: str = "no"

    @property
    def matches(self):
        return self.error is not None and self.error <= SAME_IN_FP32

    @property
    def is_whole(self):
        return self.matches and self.graphs == 1 and self.exported != "no"


def first_line(error):
    text = str(error).strip().partition("\n")[0].rpartition(" graph: ")[2].replace("|", "or")
    if "data-dependent" in text or "depends on data" in text:
        return "its code branches on the values in a tensor"
    if "object has no attribute" in text:
        return "it needs a cache of its own kind"
    return re.sub(r"^/\S+: | at \S+\.py:\d+| of type <.*", "", text.partition(". ")[0])[:160]


def measure(name, exports=True):
    if name in NOT_RUN:
        return Outcome(None, 0, Counter(), Counter(), NOT_RUN[name])
    want = generated(build(name))
    fast = tensorweld.compile(build(name))
    with recording() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = generated(fast)
    outcome = Outcome(
        error_of(got, want), tensorweld.stats(fast).graphs, report.formed, report.fallbacks
    )
    reasons = [str(each.message) for each in caught if str(each.message).startswith("tensorweld ")]
    outcome.reason = first_line(reasons[0].partition(": ")[2]) if reasons else ""
    if exports:
        try:
            error, unpaged = exported_error(build(name), want)
        except Exception as failure:  # a model's code may raise anything on symbolic tensors
            outcome.reason = outcome.reason or first_line(failure)
        else:
            outcome.error = max(outcome.error, error)
            outcome.exported = "unpaged" if unpaged else "paged"
            outcome.reason = outcome.reason or first_line(unpaged or "")
    return outcome


def row(name, outcome):
    if outcome.error is None:
        return f"| `{name}` | not run | | no | | {outcome.reason} |"
    fused = [what for what, ops in FUSIONS.items() if any(outcome.formed[op] for op in ops)]
    fallbacks = [f"`{op.removesuffix('.default')}`" for op in sorted(outcome.fallbacks)]
    notes = [outcome.reason, f"falls back for {', '.join(fallbacks)}" if fallbacks else ""]
    cells = [
        f"`{name}`",
        f"{'yes' if outcome.matches else '**no**'}, {outcome.error:.0e}",
        str(outcome.graphs),
        outcome.exported,
        ", ".join(fused),
        "; ".join(filter(None, notes)),
    ]
    return f"| {' | '.join(cells)} |"


def update_table(page, rows):
    """In the page's first table. Rows that were not measured again stay."""
    text = page.read_text("utf-8")
    old = re.search(r"(^\| `.*\n)+", text, re.MULTILINE)
    rows = {line.split("`")[1]: line for line in old[0].splitlines()} | rows
    table = "".join(f"{rows[name]}\n" for name in NAMES if name in rows)
    types = [name for name in NAMES if " " not in name]
    whole = [
        name for name in types if re.search(r"yes, \S+ \| 1 \| (un)?paged", rows.get(name, ""))
    ]
    text = text[: old.start()] + table + text[old.end() :]
    page.write_text(
        re.sub(r"\d+ of the \d+", f"{len(whole)} of the {len(types)}", text, count=1), "utf-8"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--table", type=Path, metavar="PAGE")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no miniature is called {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    gc.freeze()  # or each collection would walk all that PyTorch has imported
    gc.set_threshold(50_000)
    rows, all_match = {}, True
    for name in arguments.names:
        outcome = measure(name)
        rows[name] = row(name, outcome)
        all_match &= outcome.matches or name in NOT_RUN
        print(rows[name], flush=True)
    if arguments.table:
        if "gemma3n" in NOT_RUN:  # only for lack of timm, so its row stays
            rows.pop("gemma3n", None)
        update_table(arguments.table, rows)
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
