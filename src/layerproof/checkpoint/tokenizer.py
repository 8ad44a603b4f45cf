"""A checkpoint's tokenizer, loaded as engines load it. The functions run in the loader's process."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"

TIKTOKEN_LINE = re.compile(rb"\s*[\w+/=]+ \d+\s")
PLAIN_TEXT = "The ferry left at 9, and we waited"


@dataclass(frozen=True)
class ClassChoice:
    """What AutoTokenizer chooses a class by, besides the tokenizer's files. A fault in the config is not theirs."""

    model_type: str
    tokenizer_class: str | None  # config.json's
    repo: str  # transformers overrides the class of some hub repos
    has_own_code: bool  # which is never run: tokenizer.json stands in for it


@dataclass(frozen=True)
class TokenizerDescription:
    added: dict[str, int]
    special: frozenset[str]  # the added tokens that decoding can skip
    named: dict[str, str]  # "eos_token", "image_token" and the like
    last_piece: tuple[str, int]  # the ordinary token with the highest id
    prefix: list[int]  # what it puts before a text
    suffix: list[int]
    round_trip: str  # PLAIN_TEXT, encoded and decoded
    truncation: dict[str, Any] | None
    padding: dict[str, Any] | None
    dropout: float  # the share of merges that it skips at random

    def id_of(self, name: str) -> int | None:
        return self.added.get(self.named.get(name, ""))


@dataclass(frozen=True)
class LoadFailure:
    reason: str
    lacks_a_package: bool


def load_tokenizer(folder: Path, choice: ClassChoice) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    if choice.has_own_code:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    try:
        config = AutoConfig.for_model(choice.model_type)
    except Exception:  # an unknown family, or one whose config has no defaults
        config = PreTrainedConfig()
    config.update({"model_type": choice.model_type, "tokenizer_class": choice.tokenizer_class})
    config.name_or_path = choice.repo
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def describe_tokenizer(folder: Path, choice: ClassChoice) -> TokenizerDescription | LoadFailure:
    try:
        return _described(load_tokenizer(folder, choice))
    except MemoryError:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        reason = " ".join(f"{type(error).__name__}: {error}".replace(f"{folder}/", "").split())
        is_converted = not (folder / TOKENIZER).exists()  # from SentencePiece's or tiktoken's file, by their packages
        if destroyed := is_converted and next(filter(_is_no_vocabulary, folder.glob("*.model")), None):
            return LoadFailure(f"{destroyed.name} is neither SentencePiece's nor tiktoken's", lacks_a_package=False)
        return LoadFailure(reason[:300], isinstance(error, ImportError) or (is_converted and "install" in reason))


def _is_no_vocabulary(file: Path) -> bool:
    """transformers takes any file that SentencePiece refuses for tiktoken's, and so asks for that package."""
    try:
        from sentencepiece import SentencePieceProcessor

        SentencePieceProcessor(model_file=str(file))
    except ImportError:
        return False
    except (RuntimeError, OSError):
        return not TIKTOKEN_LINE.match(file.read_bytes())
    return False


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text."""
    bare, whole = (tokenizer.encode(PLAIN_TEXT, add_special_tokens=add) for add in (False, True))
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), None)
    return (whole, []) if start is None else (whole[:start], whole[start + len(bare) :])


def _described(tokenizer: Any) -> TokenizerDescription:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (backend.truncation, backend.padding) if backend else (None, None)  # a call resets both
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
    pieces = (entry for entry in tokenizer.get_vocab().items() if entry[0] not in added)
    prefix, suffix = added_around(tokenizer)
    return TokenizerDescription(
        added=added,
        special=frozenset(token.content for token in tokenizer.added_tokens_decoder.values() if token.special),
        named={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        last_piece=max(pieces, key=lambda entry: entry[1], default=("", -1)),
        prefix=prefix,
        suffix=suffix,
        round_trip=tokenizer.decode(tokenizer.encode(PLAIN_TEXT, add_special_tokens=False)),
        truncation=truncation,
        padding=padding,
        dropout=getattr(backend and backend.model, "dropout", None) or 0,
    )
