"""Events and webhooks fill a deployment run's parameters, so nothing that loads code may come from them."""

import os
from operator import attrgetter
from typing import Any

from layerproof.backends import linear, mla
from layerproof.errors import UsageError
from layerproof.settings import Settings, load_settings

WORKER_CONFIG = "LAYERPROOF_CONFIG"


# Each setting that can load code, with the values at which it loads none that the run's author chose.
HARMLESS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (False,),
    "kernels.linear": ("auto", *linear.BUILT_IN),
    "kernels.mla": ("auto", *mla.BUILT_IN),
    "flow.ray_address": (None,),  # what a cluster sends back is unpickled
}


def worker_settings(overrides: dict[str, Any] | None = None) -> Settings:
    return load_settings(os.environ.get(WORKER_CONFIG) or None, overrides)


def on_this_worker(asked: Settings) -> Settings:
    """The worker's own config, under whatever the run's parameters change from the defaults."""
    own = worker_settings()
    for name, harmless in HARMLESS.items():
        value = attrgetter(name)(asked)
        if value not in harmless and value != attrgetter(name)(own):
            raise UsageError(
                f"{name} loads code, so a deployment run's parameters may not set it to {value!r}. "
                f"Set it in the worker's own config, the file that {WORKER_CONFIG} names."
            )
    return worker_settings(asked.model_dump(mode="json", exclude_defaults=True))
