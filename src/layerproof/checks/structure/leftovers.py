"""Is the model as a loader expects it, or as training or an edit of its config left it?"""

from itertools import takewhile

from layerproof.checkpoint.model import CONFIG
from layerproof.checkpoint.names import TRAINING_WRAPPERS, WRAPPERS, module_of
from layerproof.checks.structure.survey import Results, Survey
from layerproof.report.findings import Case
from layerproof.report.rules.config import IMPOSSIBLE_CONFIG, TRAINING_WRAPPER


def training_wrappers(survey: Survey) -> Results:
    cases = []
    for weight in survey.weights:
        parts, within = weight.name.split("."), weight.name.removeprefix(module_of(weight.name)).split(".")
        # Deep inside, a family may have a part of its own called "module". Around a model or a layer it is DDP's.
        suspects = [*takewhile(WRAPPERS.__contains__, parts), *within[:2], *(part for part in parts if part[:1] == "_")]
        if wrappers := TRAINING_WRAPPERS.intersection(suspects):
            cases.append(Case(weight.name, f"has {min(wrappers)} in its name"))
    match survey.checkpoint.config.get("architectures"):
        case [str(name), *_] if name.startswith("FSDP"):
            cases.append(Case(CONFIG, f"names the architecture {name}"))
    yield from TRAINING_WRAPPER.over(cases)


def impossible_values(survey: Survey) -> Results:
    architecture = survey.architecture
    chosen, experts = architecture.size("num_experts_per_tok"), architecture.experts
    if chosen > experts > 1:
        yield IMPOSSIBLE_CONFIG.at(f"{CONFIG} sends each token to {chosen} of {experts} experts.", [CONFIG])
    end, vocabulary = architecture.size("eos_token_id"), architecture.size("vocab_size")
    if end >= vocabulary > 0:
        message = f"{CONFIG} ends a text with the token {end:,}, and the vocabulary has {vocabulary:,}."
        yield IMPOSSIBLE_CONFIG.at(message, [CONFIG], severity="warning")
