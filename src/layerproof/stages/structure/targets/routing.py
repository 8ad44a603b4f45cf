"""Does config.json tell the engine how to choose the experts?"""

from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import Rule
from layerproof.stages.structure.context import Findings, StructureContext

ROUTING_NOT_DECLARED = Rule(
    "routing-not-declared",
    summary="A target takes the routing from keys that config.json lacks, such as DeepSeek-V3's `topk_method`.",
    why="transformers has that routing built in, so a config that it made has no such keys. Without `topk_method` vLLM "
    "has no parameter for the router's bias and stops. Without `scoring_func` it silently scores by softmax.",
    hint="Add the keys to config.json, as the published model has them.",
    repair="with a --source that has them",
)


def routing_keys(context: StructureContext) -> Findings:
    """Only with a target: the checkpoint is as transformers saves it."""
    config, roles = context.checkpoint.text_config, context.condensed.roles.values()
    if not context.targets or not any(role.is_router_bias for role in roles) or context.checkpoint.params is not None:
        return
    for engine in context.engines:
        if needed := engine.routing_keys_lacking(config):
            keys = " and ".join(f'"{key}": "{value}"' for key, value in needed.items())
            message = f"The routers have a bias, so {engine.title} {engine.version} needs {keys} in {CONFIG}."
            yield ROUTING_NOT_DECLARED.at(message, [CONFIG])


CHECKS = [routing_keys]
