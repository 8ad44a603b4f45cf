"""Makes the prompts that the server scores."""

import random
from dataclasses import dataclass

from layerproof.core.errors import CannotRunError

PASSAGE_TOKENS = (16, 64)
RECURRING = 0.2  # the share of passages that are taken from earlier in the prompt
DECODED_SHARE, MAX_DECODED = 1 / 4, 128  # of a context. Each decoded token is a step of the server's.
SPARE_POSITIONS = 8  # SGLang keeps the last few of its context for itself
SHORTEST_CONTEXT = 32


@dataclass(frozen=True)
class Corpus:
    ids: list[int]
    start: list[int]  # what the tokenizer puts before every text
    positions: int | None  # the model's
    tokens: int  # to compare

    def prompts(self, seed: int, max_model_len: int | None) -> tuple[list[list[int]], int]:
        """Prompts of one length, and how many tokens the server is to add to each.

        They are passages from random places. Some recur, and predicting those takes attention over the distance.
        """
        limits = (most - SPARE_POSITIONS for most in (self.positions, max_model_len) if most and most > 0)
        context, draw = min([self.tokens, *limits]), random.Random(seed)
        if context < SHORTEST_CONTEXT:
            raise CannotRunError(f"a context of {context + SPARE_POSITIONS} tokens is too short; raise --max-model-len")
        new_tokens = min(int(context * DECODED_SHARE), MAX_DECODED)

        def prompt() -> list[int]:
            ids = list(self.start)
            while len(ids) < context:
                text = ids[len(self.start) :] if draw.random() < RECURRING and len(ids) > context / 4 else self.ids
                length = min(draw.randint(*PASSAGE_TOKENS), len(text))
                offset = draw.randint(0, len(text) - length)
                ids += text[offset : offset + length]
            return ids[: context - new_tokens]

        return [prompt() for _ in range(round(self.tokens / context))], new_tokens
