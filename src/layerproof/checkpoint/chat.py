"""A checkpoint's chat templates, and what they make of some conversations. Rendering runs in the loader's process."""

import json
import random
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from layerproof.checkpoint.selection import NAMED_TEMPLATES
from layerproof.checkpoint.tokenizer import TOKENIZER_CONFIG

TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_FILE = "chat_template.json"
DEFAULT, TOOL_USE = "default", "tool_use"  # the two names that transformers chooses by itself
PROCESSOR = "processor"  # our name for PROCESSOR_FILE's, which only a multimodal processor reads

MAX_TEMPLATE_CHARACTERS = 2**20  # the longest published templates have about 20,000
MAX_PROMPT_CHARACTERS = 2**20
MAX_TEMPLATES = 16
MAX_OPTIONS = 32  # variables such as enable_thinking; any more are not tried
RENDER_SECONDS = 5.0  # of CPU time, for all conversations; published templates need a tenth
TODAY = datetime(2025, 3, 14, 15, 9, 26)

QUESTION, REPLY, FOLLOW_UP = "Why is the sky blue?", "Air scatters blue light", "And at dusk?"
_USER, _AGAIN = ({"role": "user", "content": text} for text in (QUESTION, FOLLOW_UP))
_ASSISTANT = {"role": "assistant", "content": REPLY}
_SYSTEM = {"role": "system", "content": "Answer briefly."}
_THOUGHT = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Recall Rayleigh.")
_PARAMETERS = {
    "city": {"type": "string", "description": "Such as Zürich", "enum": ["Zürich", "Oslo"]},
    "days": {"type": "array", "description": "From <today>", "items": {"type": "integer"}},
}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": ["city"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": _SCHEMA}}
    for name in ("weather", "sunset")
]


def _calls(arguments: object, *names: str) -> list[dict[str, Any]]:
    """The assistant calls tools, and they answer. Mistral's templates want ids of nine characters."""
    calls = [
        {"id": f"{name:0<9}", "type": "function", "function": {"name": name, "arguments": arguments}} for name in names
    ]
    results = [{"role": "tool", "tool_call_id": f"{name:0<9}", "name": name, "content": "Fine"} for name in names]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _chat(*messages: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    return {"messages": list(messages), "tools": None, "documents": None, "add_generation_prompt": True} | options


def _in_parts(role: str, text: str, *media: str) -> dict[str, Any]:
    return {"role": role, "content": [*({"type": kind} for kind in media), {"type": "text", "text": text}]}


ONE_QUESTION, IN_PARTS = "one question", "a question in parts"
FINISHED, SEVERAL_TURNS = "a finished conversation", "several turns"
WITH_SYSTEM, WITH_TOOLS = "a system prompt", "a question with tools"
WITH_MEDIA = {"an image": "image", "a video": "video", "a recording": "audio"}
_ARGUMENTS = {"city": "Zürich", "days": [1, 2]}
_EVERYTHING = (_SYSTEM, _USER, _ASSISTANT | _THOUGHT, _AGAIN)
CONVERSATIONS = {
    ONE_QUESTION: _chat(_USER),
    IN_PARTS: _chat(_in_parts("user", QUESTION)),
    WITH_SYSTEM: _chat(_SYSTEM, _USER),
    SEVERAL_TURNS: _chat(_USER, _ASSISTANT, _AGAIN),
    FINISHED: _chat(_USER, _ASSISTANT, add_generation_prompt=False),
    WITH_TOOLS: _chat(_USER, tools=_TOOLS),
    "a long conversation": _chat(_SYSTEM, *[_USER, _ASSISTANT] * 12, _AGAIN),
    "a late system prompt": _chat(_USER, _ASSISTANT, _SYSTEM, _AGAIN),
    "a developer's prompt": _chat(_SYSTEM | {"role": "developer"}, _USER),
    "untidy text": _chat(*(each | {"content": ' \n<b>É & "x"</b>\n\n' * 99} for each in (_SYSTEM, _USER, _ASSISTANT))),
    "earlier reasoning": _chat(*_EVERYTHING, _ASSISTANT | _THOUGHT, add_generation_prompt=False),
    "reasoning in the text": _chat(_USER, _ASSISTANT | {"content": f"<think>\nHm.\n</think>\n\n{REPLY}"}, _AGAIN),
    "a tool call": _chat(_SYSTEM, _USER, *_calls(_ARGUMENTS, "weather"), tools=_TOOLS),
    "two tool calls": _chat(_USER, *_calls(_ARGUMENTS, "weather", "sunset"), _ASSISTANT, _AGAIN, tools=_TOOLS),
    "a tool call as JSON text": _chat(_USER, *_calls(json.dumps(_ARGUMENTS), "weather"), tools=_TOOLS),
    "documents": _chat(_USER, documents=[{"title": "Optics", "text": "Light scatters."}]),
    "several turns in parts": _chat(*(_in_parts(each["role"], each["content"]) for each in _EVERYTHING)),
    **{name: _chat(_in_parts("user", QUESTION, kind)) for name, kind in WITH_MEDIA.items()},
}


def template_writes(prompts: Mapping[str, str], token: str) -> bool:
    """Whether the template puts the token in any of these prompts, other than by copying it from the conversation."""
    return any(token in prompt and not _holds(CONVERSATIONS.get(name), token) for name, prompt in prompts.items())


def _holds(part: object, token: str) -> bool:
    """Keys, roles and types do not count: every real conversation has them too."""
    if isinstance(part, dict):
        part = [value for key, value in part.items() if key not in ("role", "type")]
    if isinstance(part, list):
        return any(_holds(each, token) for each in part)
    return isinstance(part, str) and token in part


class ChatTemplate(NamedTuple):
    file: str
    text: object  # a string, unless the file is at fault


@dataclass(frozen=True)
class Renderings:
    """By conversation. A template that cannot be used at all has only `fault`."""

    prompts: dict[str, str]
    refusals: dict[str, str]  # the template's own, through raise_exception
    crashes: dict[str, str]
    variables: frozenset[str] = frozenset()  # that it takes from the caller
    words: frozenset[str] = frozenset()  # of its literal text
    fault: str | None = None


def templates_in(contents: Mapping[str, bytes], tokenizer_config: Mapping[str, Any]) -> dict[str, ChatTemplate]:
    """By name. As in transformers, any file of Jinja hides all of tokenizer_config.json's."""
    names = {file: match[1] for file in contents if (match := NAMED_TEMPLATES.fullmatch(file))}
    names |= {TEMPLATE_FILE: DEFAULT} if TEMPLATE_FILE in contents else {}
    found = {name: ChatTemplate(file, _as_text(contents[file])) for file, name in names.items()}
    match None if found else tokenizer_config.get("chat_template"):
        case None:
            pass
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            found = {str(entry.get("name")): ChatTemplate(TOKENIZER_CONFIG, entry.get("template")) for entry in entries}
        case dict(texts):
            found = {name: ChatTemplate(TOKENIZER_CONFIG, text) for name, text in texts.items()}
        case text:
            found = {DEFAULT: ChatTemplate(TOKENIZER_CONFIG, text)}
    if PROCESSOR_FILE in contents and TEMPLATE_FILE not in contents:
        found[PROCESSOR] = ChatTemplate(PROCESSOR_FILE, None)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            found[PROCESSOR] = ChatTemplate(PROCESSOR_FILE, json.loads(contents[PROCESSOR_FILE])["chat_template"])
    return found


def _as_text(content: bytes) -> str | None:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return None


def render_conversations(text: str, tokens: Mapping[str, str], options: tuple[str, ...] = ()) -> Renderings:
    """Renders in transformers' own sandbox. Each of `options` is also tried on and off."""
    from jinja2 import TemplateError, meta, nodes
    from jinja2.exceptions import SecurityError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        template = _compile_jinja_template(text)
        tree = template.environment.parse(text)
        literals = [node.data for node in tree.find_all(nodes.TemplateData)]
        literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        variables = frozenset(meta.find_undeclared_variables(tree))
    except (TemplateError, RecursionError, SyntaxError) as error:
        return unusable(f"does not parse: {error}" + (f" (line {error.lineno})" if hasattr(error, "lineno") else ""))
    found = Renderings({}, {}, {}, variables, frozenset(re.findall(r"\w+", " ".join(literals))))
    switched = {
        f"{option}={value}": _chat(*_EVERYTHING, **{option: value}) for option in options for value in (True, False)
    }
    for name, conversation in (CONVERSATIONS | switched).items():
        random.seed(0)
        chunks, length = [], 0
        try:
            for chunk in template.generate({**tokens, **conversation, "strftime_now": TODAY.strftime}):
                chunks.append(chunk)
                if (length := length + len(chunk)) > MAX_PROMPT_CHARACTERS:
                    return unusable(f"makes over {MAX_PROMPT_CHARACTERS:,} characters of {name}")
            found.prompts[name] = "".join(chunks)
        except MemoryError:
            raise
        except SecurityError as error:
            return unusable(f"tries to leave Jinja's sandbox: {error}")
        except Exception as error:
            is_meant = type(error) is TemplateError
            (found.refusals if is_meant else found.crashes)[name] = f"{type(error).__name__}: {error}"[:200]
    return found


def unusable(fault: str) -> Renderings:
    return Renderings({}, {}, {}, fault=fault[:300])
