"""Events and webhooks fill a deployment run's parameters, so nothing that loads code may come from them."""

import os
from operator import attrgetter
from typing import Any

from layerproof.errors import UsageError
from layerproof.settings import Settings, load_settings

WORKER_CONFIG = "LAYERPROOF_CONFIG"


def harmless_values() -> dict[str, tuple[Any, ...]]:
    """Each setting that can load code, with the values at which it loads none but ours."""
    return {
        "trust_remote_code": (False,),
        "kernels.linear": ("auto",),
        "kernels.mla": ("auto",),
        "flow.ray_address": (None,),  # what a cluster sends back is unpickled
    }


def on_this_worker(asked: Settings) -> Settings:
    """The worker's own config, under whatever the run's parameters change from the defaults."""
    config = os.environ.get(WORKER_CONFIG) or None
    own = load_settings(config)
    for name, harmless in harmless_values().items():
        value = attrgetter(name)(asked)
        if value not in harmless and value != attrgetter(name)(own):
            raise UsageError(
                f"{name} loads code, so a deployment run's parameters may not set it to {value!r}. "
                f"Set it in the worker's own config, the file that {WORKER_CONFIG} names."
            )
    return load_settings(config, asked.model_dump(mode="json", exclude_defaults=True))
