"""Misses that a newcomer can act on, and the page."""

import inspect
from html.parser import HTMLParser

import models
import pytest
import tensorweld
import torch
from checks import rand, rms, rotate_half
from rewriting import trace, trace_model
from test_probes import PROBES

# For the probes that must not fuse, the rule and its reason.
REASONS = {
    "weight_along_rows": ("rms_norm.weight", "weight is bf16[8, 1], not bf16[8]"),
    "broadcast_residual": ("add_rms_norm2", "x is bf16[8, 8] and residual is bf16[8, 1]"),
    "scaled_residual": ("add_rms_norm", "the add scales an operand (alpha=2.0)"),
    "fusing_would_cycle": ("add_rms_norm2", "an operand is computed from the add"),
    "alpha_is_kept": ("muls_add", "the add scales an operand (alpha=2.0)"),
}


@pytest.mark.parametrize("name", PROBES)
def test_probe_has_its_reason_or_no_noise(name):
    probe = PROBES[name]
    report = tensorweld.PassManager()(
        trace(lambda *inputs: probe.function(*inputs), *probe.inputs())
    )
    rule, reason = (REASONS | {"mutation_in_between": ("add_rms_norm", "aten.zero_")}).get(
        name, (None, None)
    )
    assert [(miss.rule, reason in miss.reason) for miss in report.misses] == [(rule, True)] * bool(
        rule
    ), report


def wrong_sign(x, cos, sin):
    return x * cos - rotate_half(x) * sin


def summed(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    ("function", "shapes", "miss"),
    [
        (
            wrong_sign,
            [(3, 8)] * 3,
            "the pattern has add where the graph has sub (6 of 7 operators matched)",
        ),
        (
            summed,
            [(3, 8), (8,)],
            "the pattern has mean where the graph has sum (3 of 4 operators matched)",
        ),
        (
            lambda x, r, w: rms((x.float() + r.float()).bfloat16(), w),
            [(3, 8), (3, 8), (8,)],
            "the result of the add is first cast from f32 to bf16 (1 of 2 operators matched)",
        ),
    ],
)
def test_how_far_a_rule_matched(function, shapes, miss):
    report = tensorweld.PassManager()(trace(function, *(rand(*shape) for shape in shapes)))
    assert len(report.misses) == 1 and str(report).endswith(miss), report


def layers(x, r, w):
    for _ in range(40):
        x = rms(torch.add(x, r, alpha=2), w)
    return x


@pytest.fixture(scope="module")
def layered():
    return tensorweld.explain(layers, rand(3, 8), rand(3, 8), rand(8))


def test_equal_misses_fold_into_one_row_with_the_users_line(layered):
    (miss,) = layered.misses
    assert miss.count == 40 and layered.formed["rms_norm"] == 40
    assert miss.source == f"{__file__}:{inspect.getsourcelines(layers)[1] + 2}"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.classes = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.classes += dict(attributes).get("class", "").split()
        assert not {"src", "href", "onload", "onerror"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_shows_one_layer_with_its_miss(layered):
    page = Page(layered.html())
    assert "miss" in page.classes and page.tags.count("rect") < 100
    assert any("alpha=2.0" in text for text in page.text)


def test_the_page_colours_each_fusion(tmp_path):
    module, _ = trace_model(models.build("qwen3"), models.tokens(1, 5))
    tensorweld.PassManager()(module, html=tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    before, after = map(Page, html.split("<summary>qkv_rmsnorm_rope")[1].split("<figure>")[1:3])
    colours = [
        [name for name in page.classes if name[0] == "c" and name[1:].isdigit()]
        for page in (before, after)
    ]
    assert len(colours[1]) == 1 and len(colours[0]) >= 4 and set(colours[0]) == set(colours[1])


def test_names_in_the_page_stay_text(tmp_path):
    hostile = "</title></svg><script>alert('x')</script>&lt;<img src=x onerror=alert(1)>"
    module = trace(lambda x, r, w: rms(x + r, w), rand(3, 8), rand(3, 8), rand(8))
    for index, node in enumerate(module.graph.nodes):
        node.meta |= {
            "stack_trace": f'File "{hostile}", line 1',
            "stream_label": hostile * (index < 4),
        }
    tensorweld.PassManager()(module, html=tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "img"} & set(page.tags) and f"{hostile}:1" in page.text
