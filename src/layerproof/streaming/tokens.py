"""Encodes text with the checkpoint's tokenizer, and decodes it."""

from typing import Any

from transformers import AutoTokenizer

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import has_tokenizer
from layerproof.streaming.skeleton import CannotStreamError, first_line


class Tokens:
    """The checkpoint's tokenizer. Without one a text's bytes are its ids, which serves to compare two runs."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, trust_remote_code: bool) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: Any = None
        if has_tokenizer(checkpoint):
            try:
                self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
            except Exception as error:
                needs_code = not trust_remote_code and "trust_remote_code" in str(error)
                why = "its own code runs only with --trust-remote-code" if needs_code else first_line(error)
                raise CannotStreamError(f"the tokenizer cannot be loaded: {why}") from error

    def start(self) -> list[int]:
        """What the tokenizer puts before every text."""
        if self._tokenizer is None:
            return []
        return [token for token in self._tokenizer.encode("")[:1] if token == self._tokenizer.bos_token_id]

    def encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            return [byte % self._vocabulary for byte in text.encode()]
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        if max(ids, default=0) >= self._vocabulary:
            raise CannotStreamError(f"the tokenizer gives the id {max(ids)}, but the model has {self._vocabulary} ids")
        return ids

    def decode(self, ids: list[int]) -> str:
        """Up to the first end-of-text token, which is shown."""
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        end = self._tokenizer.eos_token_id
        return str(self._tokenizer.decode(ids[: ids.index(end) + 1] if end in ids else ids))
