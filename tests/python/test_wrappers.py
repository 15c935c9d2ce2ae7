"""Models inside others: PEFT's adapters, BLIP-2, and people's own wrappers."""

import copy
import threading

import peft
import pytest
import tensorweld
import torch
import transformers
from checks import F32
from models import TINY, build, tokens

CLOSE = dict(rtol=1e-4, atol=1e-4)
IDS = tokens(2, 6)

pytestmark = pytest.mark.filterwarnings("error:tensorweld")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def base():
    return build("llama", F32, num_hidden_layers=1, initializer_range=0.1)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folders = {}
    for name, targets in (("first", ["q_proj", "v_proj"]), ("second", ["v_proj", "down_proj"])):
        config = peft.LoraConfig(
            r=4, target_modules=targets, lora_dropout=0.5, init_lora_weights=False,
            task_type="CAUSAL_LM",
        )  # fmt: skip
        folders[name] = tmp_path_factory.mktemp(name)
        peft.get_peft_model(base(), config).save_pretrained(folders[name])
    return folders


def generated(model, **inputs):
    settings = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    return torch.stack(model.generate(input_ids=IDS, **inputs, **settings).logits)


def answers_of_peft(model, folders):
    yield generated(model)
    model.load_adapter(folders["second"], "second")
    for name in ("second", "default", "second"):
        model.set_adapter(name)
        yield generated(model)
    with model.disable_adapter():
        yield generated(model)
    model.merge_adapter()
    yield generated(model)
    model.unmerge_adapter()
    yield generated(model)
    yield generated(model.merge_and_unload())


@pytest.mark.parametrize("outermost", ["peft", "tensorweld"])
def test_peft_loads_switches_disables_and_merges(adapters, outermost):
    eager = peft.PeftModel.from_pretrained(base(), adapters["first"])
    if outermost == "peft":
        compiled = tensorweld.compile(base())
        generated(compiled)
        fast = peft.PeftModel.from_pretrained(compiled, adapters["first"])
    else:
        fast = compiled = tensorweld.compile(copy.deepcopy(eager))
    want = list(answers_of_peft(eager, adapters))
    assert not any(torch.allclose(want[1], want[i], **CLOSE) for i in (0, 4))
    graphs = []
    for got, each in zip(answers_of_peft(fast, adapters), want, strict=True):
        torch.testing.assert_close(got, each, **CLOSE)
        graphs.append(tensorweld.stats(compiled).graphs)
    assert 0 < graphs[0] < graphs[1] < graphs[2] == graphs[3]  # switching back compiles nothing


def test_transformers_own_adapters_on_released_weights(adapters, tmp_path):
    base().save_pretrained(tmp_path)
    answers = []
    for model in (base(), tensorweld.from_pretrained(tmp_path)):
        answers.append([generated(model)])
        model.load_adapter(str(adapters["first"]))
        answers[-1].append(generated(model.eval()))
        model.disable_adapters()
        answers[-1].append(generated(model))
    torch.testing.assert_close(*answers, **CLOSE)


def test_a_peft_model_is_quantised_and_its_original_stays_eager(adapters):
    eager = peft.PeftModel.from_pretrained(base(), adapters["first"])
    want = generated(eager)
    fast = tensorweld.compile(eager, quantize="w8a8", quantize_skip="lora_*")
    report = tensorweld.explain(fast, IDS)
    assert report.formed["static_quant_linear"] >= 7 and not report.fallbacks, report

    class Meanwhile(transformers.LogitsProcessor):
        def __call__(self, ids, scores):
            thread = threading.Thread(target=lambda: meanwhile.append(generated(eager)))
            thread.start()
            thread.join()
            return scores

    meanwhile = []
    got = generated(fast, logits_processor=[Meanwhile()])
    assert not torch.equal(got, want) and torch.cosine_similarity(got[0], want[0], -1).min() > 0.99
    assert torch.equal(got[0], fast(IDS).logits[:, -1])
    assert torch.equal(meanwhile[0], want) and "forward" not in vars(eager.get_base_model())


def test_prompt_tuning_compiles_once_for_each_form():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    eager = peft.get_peft_model(base(), config).eval()
    fast = tensorweld.compile(eager)
    for _ in range(2):
        torch.testing.assert_close(generated(fast), generated(eager), **CLOSE)
    assert tensorweld.stats(fast).graphs == 2


def test_a_wrapper_round_a_compiled_model_takes_new_options(adapters):
    twice, once = (
        tensorweld.compile(peft.PeftModel.from_pretrained(m, adapters["first"]), quantize="w8a8")
        for m in (tensorweld.compile(base()), base())
    )
    assert torch.equal(generated(twice), generated(once))


def test_blip_2_generates_through_its_language_model():
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.Blip2Config(
        vision_config=sizes | dict(image_size=8, patch_size=4),
        qformer_config=sizes,
        text_config=TINY | dict(model_type="llama", num_hidden_layers=1),
        num_query_tokens=2,
        image_token_index=500,
    )
    model = transformers.Blip2ForConditionalGeneration(config).eval()
    fast = tensorweld.compile(model)
    inputs = dict(pixel_values=torch.randn(2, 3, 8, 8), attention_mask=torch.ones_like(IDS))
    torch.testing.assert_close(generated(fast, **inputs), generated(model, **inputs), **CLOSE)
    assert tensorweld.stats(fast).packed_bytes and not tensorweld.stats(fast).left_fast_path


def test_a_generate_that_reaches_nothing_compiled_says_so():
    class Own(torch.nn.Linear):
        def generate(self, x):
            return x @ self.weight.T

    with pytest.warns(UserWarning, match="runs Own eagerly: its generate"):
        tensorweld.compile(Own(4, 4)).generate(torch.ones(4))
