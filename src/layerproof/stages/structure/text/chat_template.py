"""Does each chat template render, and does it make the prompts that the source's makes?"""

import re
from collections.abc import Iterator

from layerproof.checkpoint import chat
from layerproof.checkpoint.chat import DEFAULT, PROCESSOR, TOOL_USE, ChatTemplate, Renderings
from layerproof.checkpoint.loader import LoaderError
from layerproof.checkpoint.tokenizer import TOKENIZER_CONFIG
from layerproof.checkpoint.tokenizer_comparison import excerpts
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.stages.structure.context import Findings, StructureContext
from layerproof.stages.structure.context.text_files import TextFiles


def chat_templates(context: StructureContext) -> Findings:
    """One finding: the first error, or else the first warning."""
    text, source = context.text, context.source_text
    if text.is_damaged(TOKENIZER_CONFIG):
        return
    try:
        found = list(_failures(text))
    except LoaderError as error:
        yield NotChecked(what="the chat template", why=str(error))
        return
    if source and (text.vocabulary_files or text.templates):  # else it went with the tokenizer, which is reported
        try:
            found += _differences(text, source)
        except LoaderError as error:
            yield NotChecked(what="the chat template against the source's", why=str(error))
    yield from sorted(found, key=lambda finding: finding.severity != "error")[:1]


def _title(name: str, template: ChatTemplate) -> str:
    return f"The chat_template{'' if name in (DEFAULT, PROCESSOR) else f' {name!a}'} in {template.file}"


CHAT_TEMPLATE_FAILS = Rule(
    "chat-template-fails",
    summary="A chat template does not parse, does not render a question, or is over one of the stated limits.",
    why="The server starts, and every chat request fails. It is a warning if only some conversations fail, or if the "
    "template leaves the question out.",
    hint="Copy the template from the source model. One that was pasted into JSON has often lost its escapes.",
    repair="with --source",
)


def _failures(text: TextFiles) -> Iterator[Finding]:
    for name, rendered in text.renderings.items():
        title, files = _title(name, text.templates[name]), [text.templates[name].file]
        if rendered.fault:
            yield CHAT_TEMPLATE_FAILS.at(f"{title} {rendered.fault}.", files)
        elif name == TOOL_USE and (crash := rendered.crashes.get(chat.WITH_TOOLS)):
            yield CHAT_TEMPLATE_FAILS.at(f"{title} fails on {chat.WITH_TOOLS}: {crash}.", files)
        elif name in (DEFAULT, PROCESSOR):
            yield from _failures_in_chat(rendered, title, files, has_tool_use=TOOL_USE in text.templates)
    if text.templates and not text.templates.keys() & {DEFAULT, PROCESSOR}:
        file = next(iter(text.templates.values())).file
        message = f"No chat_template in {file} is named {DEFAULT!a}, so a request must choose one."
        yield CHAT_TEMPLATE_FAILS.at(message, [file], severity="warning")


def _failures_in_chat(rendered: Renderings, title: str, files: list[str], *, has_tool_use: bool) -> Iterator[Finding]:
    """A template may take content as a string or only in parts, and may refuse a role on purpose."""
    asked = [rendered.prompts[name] for name in (chat.ONE_QUESTION, chat.IN_PARTS) if name in rendered.prompts]
    if not asked:
        reason = (rendered.refusals | rendered.crashes)[chat.ONE_QUESTION]
        is_meant = chat.ONE_QUESTION in rendered.refusals
        message = f"{title} fails on {chat.ONE_QUESTION}: {reason}."
        yield CHAT_TEMPLATE_FAILS.at(message, files, severity="warning" if is_meant else "error")
    elif not any(chat.QUESTION in prompt for prompt in asked):
        yield CHAT_TEMPLATE_FAILS.at(f"{title} leaves out the user's message.", files, severity="warning")
    elif chat.QUESTION in rendered.prompts.get(chat.ONE_QUESTION, ""):
        if chat.FOLLOW_UP not in rendered.prompts.get(chat.SEVERAL_TURNS, chat.FOLLOW_UP):
            message = f"{title} leaves out the last of several turns."
            yield CHAT_TEMPLATE_FAILS.at(message, files, severity="warning")
        for name in (chat.WITH_SYSTEM, chat.SEVERAL_TURNS, *(() if has_tool_use else (chat.WITH_TOOLS,))):
            if crash := rendered.crashes.get(name):
                yield CHAT_TEMPLATE_FAILS.at(f"{title} fails on {name}: {crash}.", files, severity="warning")


CHAT_TEMPLATE_DIFFERS = Rule(
    "chat-template-differs",
    summary="A chat template of the source's is absent, or makes another prompt of the same conversation.",
    why="Chat requests fail, or the model is fed a format that it was not trained on. It is a warning for a template "
    "that a request must ask for by name, and for a change that none of the trial conversations reaches.",
    hint="Copy the template from the source model. If the change is meant, give a source that has it too.",
    repair="with --source",
)


def _differences(text: TextFiles, source: TextFiles) -> Iterator[Finding]:
    if any(rendered.fault for rendered in text.renderings.values()):
        return
    for name in dict.fromkeys((*source.renderings, *({TOOL_USE, PROCESSOR} & text.templates.keys()))):
        ours, theirs = _chosen(name, text), _chosen(name, source)
        if theirs is None or source.renderings[theirs].fault:
            continue
        is_automatic = name in (DEFAULT, TOOL_USE, PROCESSOR)
        finding: Finding | None
        if ours is None:
            message = f"{_title(theirs, source.templates[theirs])} is in the source, and has no counterpart here."
            finding = CHAT_TEMPLATE_DIFFERS.at(message, [source.templates[theirs].file])
        elif name == DEFAULT and PROCESSOR in source.renderings and not _difference(text, ours, source, PROCESSOR):
            continue  # saving a processor writes its template over the tokenizer's
        elif not (finding := _difference(text, ours, source, theirs, tools_only=name == TOOL_USE)):
            continue
        yield finding if is_automatic else finding.model_copy(update={"severity": "warning"})


def _chosen(name: str, text: TextFiles) -> str | None:
    """The template that serves in place of `name`."""
    fallbacks = (DEFAULT, PROCESSOR) if name in (DEFAULT, TOOL_USE, PROCESSOR) else ()
    return next((each for each in (name, *fallbacks) if each in text.renderings), None)


def _difference(
    text: TextFiles, name: str, source: TextFiles, their_name: str, *, tools_only: bool = False
) -> Finding | None:
    template, their_template = text.templates[name], source.templates[their_name]
    if (template.text, text.named_tokens) == (their_template.text, source.named_tokens):
        return None
    variables = source.renderings[their_name].variables - chat.CONVERSATIONS[chat.ONE_QUESTION].keys()
    options = tuple(sorted(each for each in variables if not each.endswith("_token"))[: chat.MAX_OPTIONS])
    ours, theirs = text.render(template, options), source.render(their_template, options)
    title, files = _title(name, template), [template.file]
    if ours.fault:
        return CHAT_TEMPLATE_FAILS.at(f"{title} {ours.fault}.", files)
    for conversation, wanted in theirs.prompts.items():
        prompt = ours.prompts.get(conversation)
        if prompt == wanted or (tools_only and not chat.CONVERSATIONS.get(conversation, {}).get("tools")):
            continue
        if prompt is None:
            reason = (ours.refusals | ours.crashes)[conversation]
            return CHAT_TEMPLATE_DIFFERS.at(f"{title} fails on {conversation}, unlike the source's: {reason}.", files)
        one, other = excerpts(prompt, wanted)
        message = f"{title} writes {one} for {conversation}, where the source's writes {other}."
        if template.text == their_template.text:
            message += f" The templates are the same; the tokens that {TOKENIZER_CONFIG} names are not."
            files = list(dict.fromkeys((TOKENIZER_CONFIG, *files)))
        written = (token for token in text.template_tokens if chat.template_writes(ours.prompts, token))
        new_tokens = (token for token in written if not chat.template_writes(theirs.prompts, token))
        return CHAT_TEMPLATE_DIFFERS.at(message, files, subjects=new_tokens)
    seen = set(re.findall(r"\w+", " ".join(theirs.prompts.values())))
    if not tools_only and (lost := sorted(theirs.words - ours.words - seen)):
        message = f"{title} lacks the source's {lost[0][:60]!a}, in a part that no trial conversation reaches."
        return CHAT_TEMPLATE_DIFFERS.at(message, files, severity="warning")
    return None


CHECKS = [chat_templates]
