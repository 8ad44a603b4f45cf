"""Text and conversations as a checkpoint's tokenizer encodes them. The functions run in the loader's process."""

import itertools
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from layerproof.checkpoint.tokenizer import ClassChoice, load_tokenizer


def encode_texts(folder: Path, choice: ClassChoice, probes: list[str], add_special_tokens: bool) -> list[list[int]]:
    tokenizer = load_tokenizer(folder, choice)
    return [tokenizer.encode(probe, add_special_tokens=add_special_tokens) for probe in probes]


def decode_ids(folder: Path, choice: ClassChoice, sequences: list[list[int]]) -> list[str]:
    tokenizer = load_tokenizer(folder, choice)
    return [tokenizer.decode([id for id in ids if 0 <= id < len(tokenizer)]) for ids in sequences]


def chat_prompts(
    folder: Path,
    choice: ClassChoice,
    template: str,
    messages: list[dict[str, Any]],
    options: list[dict[str, bool]],
    now: datetime,
) -> list[list[list[int]]]:
    """For each of `options`, all that a server may rightly make of the messages.

    Its date may be a day from ours, and it gives content in parts to a template that reads parts.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    tokenizer, render = load_tokenizer(folder, choice), _compile_jinja_template(template).render
    usual = tokenizer.special_tokens_map | {"tools": None, "documents": None, "add_generation_prompt": True}
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def prompts(option: dict[str, bool]) -> Iterator[str]:
        for form, days in itertools.product((messages, in_parts), (0, -1, 1)):
            try:
                yield render(usual | option, messages=form, strftime_now=(now + timedelta(days)).strftime)
            except Exception:
                if form is messages and not option:
                    raise

    return [[tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts(option)] for option in options]
