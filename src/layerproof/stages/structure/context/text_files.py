"""The files that decide what a model is fed and when it stops, each read and loaded once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layerproof.checkpoint import chat
from layerproof.checkpoint.description import CONFIG, GENERATION_CONFIG, Checkpoint, Damage
from layerproof.checkpoint.loader import LoaderError, LoaderLimitError, SmallFiles, ask_loader, small_files
from layerproof.checkpoint.opening import unreadable
from layerproof.checkpoint.selection import template_files, tokenizer_files, vocabulary_files
from layerproof.checkpoint.tokenizer import (
    SPECIAL_TOKENS_MAP,
    TOKENIZER,
    TOKENIZER_CONFIG,
    ClassChoice,
    LoadFailure,
    TokenizerDescription,
    describe_tokenizer,
)
from layerproof.io.files import is_lfs_pointer, read_json
from layerproof.models.config_keys import GENERATES_TEXT


@dataclass(eq=False)
class TextFiles:
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        files = self.checkpoint.files
        self.vocabulary_files = vocabulary_files(files.sizes)
        self.damage: list[Damage] = []
        self._tables: dict[str, dict[str, Any]] = {}
        own = () if self.checkpoint.params is None else ("tekken.json",)
        for name in filter(files.sizes.__contains__, (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, GENERATION_CONFIG, *own)):
            try:
                self._tables[name] = read_json(files, name)
            except (ValueError, OSError) as error:
                self.damage.append(unreadable(files, name, error))
        # Without a tokenizer.json, perhaps only the checkpoint's own code could tell that the vocabulary is gone.
        others = () if TOKENIZER in files.sizes else self.vocabulary_files
        if all(not files.sizes[name] or is_lfs_pointer(files, name) for name in others):
            self.damage += [unreadable(files, name, ValueError("it is empty")) for name in others]
        self.tokenizer_config = self._tables.get(TOKENIZER_CONFIG, {})
        self.generation_config = self._tables.get(GENERATION_CONFIG)
        self.main_file = TOKENIZER if TOKENIZER in files.sizes else next(iter(self.vocabulary_files), TOKENIZER)

    def is_damaged(self, *names: str) -> bool:
        return any(damage.file in names for damage in (*self.damage, *self.checkpoint.damage))

    @property
    def continues_text(self) -> bool:
        """Encoders, embedding models and translators append EOS and need no stop token."""
        config = self.checkpoint.config
        names = config.get("architectures")
        return (not names or bool(GENERATES_TEXT.search(str(names)))) and not config.get("is_encoder_decoder")

    @cached_property
    def class_choice(self) -> ClassChoice:
        checkpoint, code = self.checkpoint, self.tokenizer_config.get("auto_map")
        named = checkpoint.config.get("tokenizer_class")
        return ClassChoice(
            model_type=str(checkpoint.config.get("model_type", "")),
            tokenizer_class=named if isinstance(named, str) else None,
            repo=checkpoint.id if checkpoint.revision else "",
            has_own_code=bool(code.get("AutoTokenizer") if isinstance(code, dict) else code),
        )

    @cached_property
    def tokenizer_files(self) -> SmallFiles:
        return small_files(self.checkpoint.files, tokenizer_files(self.checkpoint.files.sizes))

    @cached_property
    def loaded(self) -> TokenizerDescription | LoadFailure | str:
        """The tokenizer, or its fault, or why nothing can be said of it."""
        if not self.vocabulary_files:
            return "there is no tokenizer"
        if self.is_damaged(TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, *self.vocabulary_files):
            return "a file of the tokenizer cannot be read"
        if self.checkpoint.params is not None and self.main_file != TOKENIZER:
            return f"engines read {self.main_file} with mistral-common, which layerproof does not run"
        own_code = "the tokenizer is the checkpoint's own code, which this stage never runs"
        if self.class_choice.has_own_code and self.main_file != TOKENIZER:
            return own_code
        try:
            loaded = ask_loader(describe_tokenizer, self.tokenizer_files, self.class_choice)
        except LoaderLimitError as error:
            return LoadFailure(str(error), lacks_a_package=False)
        except LoaderError as error:
            return str(error)
        if isinstance(loaded, LoadFailure) and loaded.lacks_a_package:
            return f"a package that the tokenizer needs is not installed ({loaded.reason})"
        return loaded

    @property
    def tokenizer(self) -> TokenizerDescription | None:
        return self.loaded if isinstance(self.loaded, TokenizerDescription) else None

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """What a template knows as `bos_token` and so on. The config tells, where the tokenizer cannot be loaded."""
        if self.tokenizer:
            return self.tokenizer.named
        given = self._tables.get(SPECIAL_TOKENS_MAP, {}) | self.tokenizer_config
        return {name: token for name, value in given.items() if name.endswith("_token") and (token := _content(value))}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        if self.tokenizer:
            return self.tokenizer.added
        listed = self.tokenizer_config.get("added_tokens_decoder")
        entries = listed.items() if isinstance(listed, dict) else ()
        return {
            token: int(id) for id, value in entries if re.fullmatch(r"[0-9]{1,9}", id) and (token := _content(value))
        }

    def token_named(self, id: int) -> str:
        token = next((token for token, known in self.added_tokens.items() if known == id), None)
        return f"{token!a} ({id})" if token else f"the token {id}"

    @cached_property
    def eos_ids(self) -> dict[str, set[int]]:
        """By the file that names them."""
        config = self.checkpoint.config
        own = self.added_tokens.get(self.named_tokens.get("eos_token", ""))
        if self.checkpoint.params is not None:  # Mistral's layout leaves it to the tokenizer
            config = {"eos_token_id": own}
        return {
            GENERATION_CONFIG: token_ids((self.generation_config or {}).get("eos_token_id")),
            TOKENIZER_CONFIG: token_ids(own),
            CONFIG: token_ids(config.get("eos_token_id")) or token_ids(self.checkpoint.text_config.get("eos_token_id")),
        }

    @property
    def generation_file(self) -> str:
        """Where transformers' generate() takes its stop tokens from."""
        return CONFIG if self.generation_config is None else GENERATION_CONFIG

    @property
    def stop_ids(self) -> set[int]:
        """What every engine stops on. SGLang alone adds config.json's to generation_config.json's."""
        return self.eos_ids[self.generation_file] | self.eos_ids[TOKENIZER_CONFIG]

    @cached_property
    def templates(self) -> dict[str, chat.ChatTemplate]:
        """Raises LoaderError if a file cannot be read."""
        files = self.checkpoint.files
        return chat.templates_in(small_files(files, template_files(files.sizes)).contents, self.tokenizer_config)

    def render(self, template: chat.ChatTemplate, options: tuple[str, ...] = ()) -> chat.Renderings:
        """Raises LoaderError where the template is not to blame."""
        if not isinstance(template.text, str):
            return chat.unusable("cannot be read as text")
        if len(template.text) > chat.MAX_TEMPLATE_CHARACTERS:
            return chat.unusable(f"has over {chat.MAX_TEMPLATE_CHARACTERS:,} characters")
        try:
            return ask_loader(
                chat.render_conversations, template.text, self.named_tokens, options, timeout=chat.RENDER_SECONDS
            )
        except LoaderLimitError as error:
            return chat.unusable(f"does not finish: {error}")

    @cached_property
    def renderings(self) -> dict[str, chat.Renderings]:
        """By the template's name. Raises LoaderError where no template is to blame."""
        found = {}
        for name, template in self.templates.items():
            if len(self.templates) > chat.MAX_TEMPLATES:
                return {name: chat.unusable(f"is one of over {chat.MAX_TEMPLATES} templates")}
            found[name] = self.render(template)
        return found

    @cached_property
    def prompts(self) -> Mapping[str, str]:
        """What the default template makes of each conversation; empty if there is none that works."""
        try:
            chosen = self.renderings.get(chat.DEFAULT) or self.renderings.get(chat.PROCESSOR)
        except LoaderError:  # the check of templates lists it
            return {}
        return chosen.prompts if chosen else {}

    @cached_property
    def tokens_in_prompts(self) -> list[str]:
        """The added tokens in the default template's prompts, those of our own messages included."""
        text = "".join(self._text_prompts.values())
        return [token for token in self.added_tokens if token in text]

    @cached_property
    def template_tokens(self) -> list[str]:
        """The added tokens that the default template itself writes."""
        return [token for token in self.tokens_in_prompts if chat.template_writes(self._text_prompts, token)]

    @cached_property
    def _text_prompts(self) -> Mapping[str, str]:
        """Not those with media, whose tokens a processor replaces."""
        return {name: prompt for name, prompt in self.prompts.items() if name not in chat.WITH_MEDIA}


def token_ids(value: object) -> set[int]:
    return {id for id in (value if isinstance(value, list) else [value]) if type(id) is int}


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
