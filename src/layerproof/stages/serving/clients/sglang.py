"""Asks SGLang, through its native /generate."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from layerproof.core.errors import CannotRunError
from layerproof.engines.sglang import SGLANG
from layerproof.stages.serving.clients.client import PLAIN_SAMPLING, Client, Completion, TopLogprobs
from layerproof.stages.serving.connection import quoted

GENERATE = "/generate"
INFO_PATHS = ("/server_info", "/get_server_info")  # the second is its older name


class SglangClient(Client):
    title = SGLANG.title

    def complete(self, prompts: list[list[int]], new_tokens: int, *, top: int = 0, seed: int = 0) -> list[Completion]:
        """SGLang takes a seed only when it is started for deterministic inference, so none is sent."""
        sampling = {"max_new_tokens": new_tokens, "temperature": 1 if top else 0, "ignore_eos": top > 0}
        request = {"input_ids": prompts, "sampling_params": sampling | PLAIN_SAMPLING, "return_logprob": True}
        if top:
            request |= {"logprob_start_len": 0, "top_logprobs_num": top}
        replies = self.connection.json(GENERATE, request)
        with self.reading(GENERATE):
            return [
                Completion(
                    tokens=[int(id) for _, id, *_ in meta["output_token_logprobs"]],
                    stopped=meta["finish_reason"]["type"] == "stop",
                    logprobs=_logprobs(meta) if top else [],
                )
                for meta in (reply["meta_info"] for reply in replies)
            ]

    def version(self) -> str | None:
        return self._info.get("version")

    def kv_cache_dtype(self) -> str | None:
        return self._info.get("kv_cache_dtype")

    @cached_property
    def _info(self) -> dict[str, str]:
        """Only these two, for the reply holds all of the server's flags, its key among them."""
        for path in INFO_PATHS:
            with suppress(CannotRunError), self.reading(path):
                info = self.connection.json(path)
                return {name: quoted(info[name]) for name in ("version", "kv_cache_dtype") if info.get(name)}
        return {}


def _logprobs(meta: dict[str, Any]) -> list[TopLogprobs]:
    """Its JSON writer turns NaN into null."""
    if not meta.get("input_top_logprobs"):
        raise CannotRunError("the server cannot score a prompt: SGLang gave no input_top_logprobs")
    return [
        {int(id): float("nan" if logprob is None else logprob) for logprob, id, *_ in top}
        for top in (*meta["input_top_logprobs"][1:], *meta["output_top_logprobs"])
    ]
