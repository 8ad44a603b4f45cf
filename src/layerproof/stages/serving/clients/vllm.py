"""Asks vLLM, through /v1/completions and its `prompt_logprobs`."""

import re
from contextlib import suppress
from typing import Any

from layerproof.core.errors import CannotRunError
from layerproof.engines.vllm import VLLM
from layerproof.stages.serving.clients.client import (
    PLAIN_SAMPLING,
    Client,
    Completion,
    NotFiniteError,
    TopLogprobs,
    too_few_logprobs,
)
from layerproof.stages.serving.connection import ReplyError, quoted

COMPLETIONS = "/v1/completions"
_NAN = re.compile(r"Out of range float values")  # it cannot write its own answer as JSON
_TOO_MANY = re.compile(r"logprobs of \d+, which is greater than max allowed")
_CACHE_DTYPE = re.compile(r'^vllm:cache_config_info\{.*?\bcache_dtype="(\w+)"', re.MULTILINE)


class VllmClient(Client):
    title = VLLM.title
    own_kv_caches = ("fp8_ds_mla",)  # for DeepSeek's sparse attention
    longrope_by_max_model_len = True

    def complete(self, prompts: list[list[int]], new_tokens: int, *, top: int = 0, seed: int = 0) -> list[Completion]:
        request = {"model": self.card.id, "prompt": prompts, "max_tokens": new_tokens, "return_token_ids": True}
        request |= {"temperature": 0, **PLAIN_SAMPLING}
        if top:
            request |= {"temperature": 1, "seed": seed, "ignore_eos": True}
            request |= {"prompt_logprobs": top, "logprobs": top, "return_tokens_as_token_ids": True}
        try:
            reply = self.connection.json(COMPLETIONS, request)
        except ReplyError as error:
            if _NAN.search(error.words):
                raise NotFiniteError from None
            raise too_few_logprobs(error.words) if _TOO_MANY.search(error.words) else error from None
        with self.reading(COMPLETIONS):
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            logprobs = [self._logprobs(choice) if top else [] for choice in choices]
            return [
                Completion([int(token) for token in choice["token_ids"]], choice["finish_reason"] == "stop", scored)
                for choice, scored in zip(choices, logprobs, strict=True)
            ]

    def version(self) -> str | None:
        with suppress(CannotRunError), self.reading("/version"):
            return quoted(self.connection.json("/version")["version"])
        return None

    def kv_cache_dtype(self) -> str | None:
        with suppress(CannotRunError):
            return (found := _CACHE_DTYPE.search(self.connection.text("/metrics"))) and quoted(found[1])
        return None

    def _logprobs(self, choice: dict[str, Any]) -> list[TopLogprobs]:
        if not choice.get("prompt_logprobs"):
            owner = quoted(self.card.owned_by or "it", 40)
            raise CannotRunError(f"the server cannot score a prompt: {owner} gives no prompt_logprobs, as vLLM does")
        prompt = [{id: entry["logprob"] for id, entry in top.items()} for top in choice["prompt_logprobs"][1:]]
        return [
            {int(id.removeprefix("token_id:")): float("nan" if value is None else value) for id, value in top.items()}
            for top in (*prompt, *choice["logprobs"]["top_logprobs"])
        ]
