"""Does a running vLLM or SGLang server answer as the checkpoint should?"""

from contextlib import nullcontext

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.errors import CannotRunError, reason_for
from layerproof.core.findings import Finding, NotChecked
from layerproof.device.inventory import devices
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.quality.text import CPU_CONTEXT, GPU_CONTEXT, read_text
from layerproof.stages.serving.connection import quoted
from layerproof.stages.serving.metrics import ServingMetrics
from layerproof.stages.serving.process import started_server
from layerproof.stages.serving.prompts import Corpus
from layerproof.stages.serving.questions import Answers, ask
from layerproof.streaming.watchdog import call_with_watchdog


def skip_reason(context: Context) -> str | None:
    settings = context.settings
    if settings.serving.endpoint is None and settings.serving.command is None:
        return "give --endpoint, the URL of a running vLLM or SGLang"
    return None


def run(context: Context) -> tuple[Outcome, Context]:
    checkpoint, shards, settings = context.checkpoint, context.shards, context.settings
    assert checkpoint is not None and shards is not None
    serving = settings.serving
    timeout = "serving.timeout_seconds", serving.timeout_seconds
    by_default = GPU_CONTEXT if devices(settings.device)[0].is_cuda else CPU_CONTEXT
    corpus = call_with_watchdog("cpu", *timeout, _corpus, shards, settings.serving.tokens or by_default, settings)
    with nullcontext(serving.endpoint) if serving.endpoint else started_server(checkpoint.folder, serving) as url:
        answers = ask(url, checkpoint, corpus, serving)
    compared = Outcome()
    if answers.scores is not None:
        try:
            compared = call_with_watchdog(
                settings.device, *timeout, _compare, shards, context.source, answers, settings
            )
        except CannotRunError as error:
            compared = Outcome(unfinished=reason_for(error))
    return outcome_of(answers, compared), context


def outcome_of(answers: Answers, compared: Outcome) -> Outcome:
    figures = compared.metrics.model_dump() | {"server": answers.server, "model": quoted(answers.card.id)}
    return Outcome(
        findings=[*compared.findings, *(each for each in answers.results if isinstance(each, Finding))],
        not_checked=[*compared.not_checked, *(each for each in answers.results if isinstance(each, NotChecked))],
        unfinished=answers.unfinished or compared.unfinished,
        metrics=ServingMetrics(**figures),
    )


# Only the worker imports transformers.


def _corpus(device: torch.device, shards: Checkpoint, count: int, settings: Settings) -> Corpus:
    from layerproof.streaming.plan import make_plan
    from layerproof.streaming.tokens import Tokens

    plan = make_plan(shards, settings.trust_remote_code)
    tokens = Tokens(shards, plan.vocabulary, settings.trust_remote_code)
    text = read_text(settings.quality.model_copy(update={"tokens": max(count, GPU_CONTEXT)}))
    if not (ids := tokens.encode(text)):
        raise CannotRunError("the tokenizer makes no tokens of quality.text")
    return Corpus(ids, tokens.start(), plan.positions, count)


def _compare(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, answers: Answers, settings: Settings
) -> Outcome:
    from layerproof.stages.serving.check import evaluate_serving

    return evaluate_serving(device, shards, source, answers, settings)
