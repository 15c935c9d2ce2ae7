"""The one reading of a generation config: what each key does to an answer, as in Transformers."""

import os
import warnings
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _native

GENERATION_CONFIG = "generation_config.json"

DEFAULT_NEW_TOKENS = 256  # Transformers' 20 would cut most answers short

_SEED_STEP = 0xD1B54A32D192ED03  # so large that no other small seed gives a copy's numbers

# The sampler's own keys. Those of the first kind count only with `do_sample`.
_WARPERS = (
    "temperature", "top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff",
)  # fmt: skip
_PROCESSORS = (
    "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens", "remove_invalid_values",
    "eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens",
    "begin_suppress_tokens", "exponential_decay_length_penalty", "bad_words_ids", "sequence_bias",
    "presence_penalty", "frequency_penalty",  # OpenAI's, which Transformers lacks
)  # fmt: skip
_OF_THE_LOOP = (
    "do_sample", "max_length", "max_new_tokens", "max_time", "stop_strings", "pad_token_id",
    "num_return_sequences",
)  # fmt: skip
# These change only how Transformers computes the same tokens, or serve one that is not honoured.
_WITHOUT_EFFECT = (
    "bos_token_id", "decoder_start_token_id", "renormalize_logits", "use_cache", "cache_config",
    "max_cache_len", "compile_config", "disable_compile", "continuous_batching_config",
    "prefill_chunk_size", "low_memory", "early_stopping", "length_penalty", "num_beam_groups",
    "diversity_penalty", "use_mtp", "speculation_type", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "assistant_ensemble_weight", "target_lookbehind",
    "prompt_lookup_num_tokens", "max_matching_ngram_size", "transformers_version",
    "cache_implementation",  # unless it is "quantized"
)  # fmt: skip
# What is missing for each key that is not honoured, and its values that ask for nothing.
_SEARCHES: dict[str, tuple[str, tuple[Any, ...]]] = {
    "num_beams": ("beam search", (1,)),
    "constraints": ("beam search", ()),
    "force_words_ids": ("beam search", ()),
    "penalty_alpha": ("contrastive search", (0,)),
    "dola_layers": ("DoLa decoding", ()),
    "guidance_scale": ("classifier-free guidance", (1,)),
    "watermarking_config": ("watermarking", ()),
    "token_healing": ("token healing", (False,)),
    "is_assistant": ("assisted decoding", (False,)),
}
_OUTPUTS = (
    "return_dict_in_generate", "output_scores", "output_logits", "output_attentions",
    "output_hidden_states",
)  # fmt: skip
_NOT_HONOURED = _SEARCHES | dict.fromkeys(_OUTPUTS, ("output but the tokens", (False,)))

KEYS = {*_WARPERS, *_PROCESSORS, *_OF_THE_LOOP, *_WITHOUT_EFFECT, *_NOT_HONOURED}


def as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _several(value: Any) -> list[Any]:
    value = as_list(value)
    return [] if value is None else list(value) if hasattr(value, "__iter__") else [value]


def _lacks(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, (lack, idle) in _NOT_HONOURED.items():
        if config.get(key) not in (None, *idle):
            yield key, f"{key}={config[key]!r} is not honoured: an exported model has no {lack}"
    if config.get("cache_implementation") == "quantized":
        yield "cache_implementation", "cache_implementation='quantized' is not honoured"


def only_in_transformers(config: Mapping[str, Any]) -> list[str]:
    """The keys by which Transformers, without beams or code from the hub, chooses other tokens."""
    built_in = ("guidance_scale", "watermarking_config", "token_healing", "cache_implementation")
    return [key for key, _ in _lacks(config) if key in built_in]


def complaints(config: Mapping[str, Any], vocabulary: int) -> Iterator[str]:
    """A line for each key that an exported file would not honour."""
    yield from (line for _, line in _lacks(config))
    unknown = sorted(k for k in config.keys() - KEYS if k[:1] != "_" and config[k] is not None)
    if len(unknown) == 1:
        yield f"{unknown[0]} is not a setting that tensorweld knows, and has no effect"
    elif unknown:
        yield f"{', '.join(unknown)} are not settings that tensorweld knows, and have no effect"
    for key in sorted(config.keys() & {*_WARPERS, *_PROCESSORS, *_OF_THE_LOOP}):
        try:
            Generation({key: config[key]}, {"do_sample": True}, 1).sampler(vocabulary)
        except ValueError as error:
            yield f"{error}, so a call that uses it must give another value"


def _layered(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """None in a config leaves the default. In a call it turns the setting off."""
    settings = {"top_k": 50} | {key: value for key, value in config.items() if value is not None}
    if isinstance(settings.get("top_p"), int | float):
        settings["top_p"] = min(settings["top_p"], 1)
    settings = {key: value for key, value in (settings | dict(given)).items() if value is not None}
    for key, line in _lacks(settings):
        if key in given or key == "num_beams":
            raise ValueError(line + ("; pass num_beams=1" if key == "num_beams" else ""))
        if key not in _OUTPUTS:
            warnings.warn(line, stacklevel=2)
    return settings


def _records(key: str, value: Any) -> list[list[Any]]:
    """The lists of numbers that the sampler takes a setting as."""
    if key == "bad_words_ids":
        return list(map(_several, value))
    if key == "sequence_bias":
        pairs = value.items() if isinstance(value, Mapping) else value
        return [[*word, bias] for word, bias in {tuple(w): b for w, b in pairs}.items()]
    return [_several(value)]


class Generation:
    """The settings of one call: those `given`, and for the rest the config's."""

    def __init__(
        self,
        config: Mapping[str, Any],
        given: Mapping[str, Any],
        prompt_length: int,
        positions: int = 0,
    ) -> None:
        """`positions` is the longest sequence that the model was made for, if it says."""
        s = self._settings = _layered(config, given)
        self.positions = positions
        self.stop_tokens = _several(s.get("eos_token_id"))
        self.pad_token: int | None = next(
            iter(_several(s.get("pad_token_id")) + self.stop_tokens), None
        )
        strings = s.get("stop_strings", [])
        self.stop_strings: list[str] = [strings] if isinstance(strings, str) else _several(strings)
        if not all(isinstance(each, str) and each for each in self.stop_strings):
            raise ValueError(f"stop_strings is text or a list of it, not {strings!r}")
        self.max_time: float = s.get("max_time", float("inf"))
        if not isinstance(self.max_time, int | float):
            raise ValueError(f"max_time is a number of seconds, not {self.max_time!r}")
        self.copies = self._count("num_return_sequences", 1)
        if self.copies > 1 and not s.get("do_sample"):
            raise ValueError("num_return_sequences above 1 needs do_sample=True")
        self.new_tokens = self._new_tokens(prompt_length, positions)
        if "max_new_tokens" in s and given.get("max_length") is not None:
            warnings.warn("max_length has no effect beside max_new_tokens", stacklevel=2)

    def _count(self, key: str, default: int) -> int:
        value = as_list(self._settings.get(key, default))
        if not isinstance(value, int | float) or not value >= 1 or value % 1 != 0:
            raise ValueError(f"{key} must be a whole number above 0, not {value!r}")
        return int(value)

    def _new_tokens(self, prompt_length: int, positions: int) -> int:
        if "max_length" in self._settings and "max_new_tokens" not in self._settings:
            if (most := self._count("max_length", 0)) <= prompt_length:
                raise ValueError(
                    f"max_length={most} leaves no room after a prompt of {prompt_length} tokens: "
                    "give max_new_tokens"
                )
            return most - prompt_length
        room = positions - prompt_length if positions > prompt_length else DEFAULT_NEW_TOKENS
        return self._count("max_new_tokens", min(room, DEFAULT_NEW_TOKENS))

    def sampler(self, vocabulary: int, copy: int = 0) -> "_native.SamplerHandle":
        """Each `copy` of one prompt draws other numbers."""
        s = {"temperature": 1.0, **self._settings, "max_new_tokens": self.new_tokens}
        seed = s["seed"] if "seed" in s else int.from_bytes(os.urandom(8), "little")
        sampler = _native.create_sampler(vocabulary, seed + copy * _SEED_STEP)
        for key in [*_PROCESSORS, "max_new_tokens", *(_WARPERS if s.get("do_sample") else ())]:
            try:
                records = [array("d", each) for each in _records(key, s[key])] if key in s else []
            except (TypeError, ValueError, OverflowError):
                raise ValueError(f"{key} cannot be {s[key]!r}") from None
            for numbers in records:
                _native.set_sampler(sampler, key, numbers.tobytes())
        return sampler
