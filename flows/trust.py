"""Events and webhooks fill a deployment run's parameters, so no code to load or server to call may come from them."""

from operator import attrgetter

from layerproof.backends import linear, mla
from layerproof.core.errors import UsageError
from layerproof.settings import Settings
from layerproof.settings.loading import WORKER_CONFIG, worker_settings

# Each setting that can load code, with the values at which it loads none that the run's author chose.
HARMLESS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (False,),
    "kernels.linear": ("auto", *linear.BUILT_IN),
    "kernels.mla": ("auto", *mla.BUILT_IN),
    "kernels.trusted_repos": ([],),
    "engine.python": (None,),
    "serving.command": (None,),
    "serving.endpoint": (None,),  # it would be sent the worker's key
    "flow.ray_address": (None,),  # what a cluster sends back is unpickled
}


def loading_code(settings: Settings) -> dict[str, object]:
    """The settings that would load code, with their values."""
    values = {name: attrgetter(name)(settings) for name in HARMLESS}
    return {name: value for name, value in values.items() if value not in HARMLESS[name]}


def danger_of(name: str) -> str:
    return f"{name} names a server to call" if name == "serving.endpoint" else f"{name} loads code"


def on_this_worker(asked: Settings) -> Settings:
    """The worker's own config, under whatever the run's parameters change from the defaults."""
    own = loading_code(worker_settings())
    for name, value in loading_code(asked).items():
        if value != own.get(name):
            raise UsageError(
                f"{danger_of(name)}, so a deployment run's parameters may not set it to {value!r}. "
                f"Set it in the worker's own config, the file that {WORKER_CONFIG} names."
            )
    return worker_settings(asked.model_dump(mode="json", exclude_defaults=True))
