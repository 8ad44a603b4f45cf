"""config.json as it is written, and as transformers resolves it: with defaults filled in and old keys moved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerproof.checkpoint.config_classes import ClassAnswer, load_config
from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.checkpoint.loader import LoaderError, LoaderLimitError, SmallFiles, ask_loader
from layerproof.formats.dialects import nested_text_config

RESOLVING_SECONDS = 10  # of CPU time; a real config takes under one
TIE = "tie_word_embeddings"


class Tying(NamedTuple):
    """Whether the head is the embedding. None if nothing says."""

    top: bool | None  # transformers and vLLM go by this
    text: bool | None  # of the nested language model, by which other loaders go


@dataclass(frozen=True)
class ResolvedConfig:
    written: Mapping[str, Any]
    resolved: Mapping[str, Any] | None = None  # None if transformers has no class for it, or refuses it
    fields: frozenset[str] = frozenset()  # the dotted keys that its class declares
    refusal: str | None = None  # transformers' reason
    failure: str | None = None  # why transformers could not be asked

    @property
    def has_own_class(self) -> bool:
        """It names a class in the checkpoint's code, which a loader that trusts that code uses instead."""
        auto_map = self.written.get("auto_map")
        return isinstance(auto_map, dict) and "AutoConfig" in auto_map

    @property
    def resolved_text(self) -> dict[str, Any]:
        """The language model's resolved config; empty if there is none."""
        resolved = self.resolved or {}
        return {**resolved, **nested_text_config(resolved)}

    @property
    def declared_text(self) -> dict[str, Any]:
        """The language model's values that its class has a use for."""
        fields = {field.removeprefix("text_config.") for field in self.fields}
        return {key: value for key, value in self.resolved_text.items() if key in fields}

    @property
    def written_tying(self) -> Tying:
        return _tying(self.written)

    @property
    def tying(self) -> Tying:
        """The class's word where it has one. Where only one level has a word, it holds for both."""
        resolved = _tying(self.resolved or {})
        top, text = (one if one is not None else other for one, other in zip(resolved, self.written_tying, strict=True))
        return Tying(text if top is None else top, top if text is None else text)

    @property
    def needs_head(self) -> bool:
        """Nothing ties it, or the top says outright that it is not tied."""
        return self.tying == (False, False) or (self.tying.top is False and self.written_tying.top is False)

    @property
    def may_use_a_head(self) -> bool:
        """Some loader takes a stored head for a layer of its own."""
        return self.needs_head or self.written_tying.text is False


def resolve_config(checkpoint: Checkpoint) -> ResolvedConfig:
    written = checkpoint.config
    if not written:
        return ResolvedConfig(written)
    # The quantisation config has checks of its own, and without it all exports of a model share one answer.
    asked = {key: value for key, value in written.items() if key != "quantization_config" or type(value) is not dict}
    asked.pop("configuration_files", None)  # which would send transformers to other files
    try:
        answer = ask_loader(load_config, SmallFiles({CONFIG: json.dumps(asked).encode()}), timeout=RESOLVING_SECONDS)
    except LoaderLimitError as error:
        answer = ClassAnswer(refusal=str(error))
    except LoaderError as error:
        return ResolvedConfig(written, failure=f"transformers could not be asked about {CONFIG}: {error}")
    return ResolvedConfig(written, answer.values, answer.fields, answer.refusal)


def _tying(config: Mapping[str, Any]) -> Tying:
    return Tying(*(bool(table[TIE]) if TIE in table else None for table in (config, nested_text_config(config))))
