"""Events and webhooks fill a deployment run's parameters, so no code to load or server to call may come from them."""

from operator import attrgetter

from layerproof.core.errors import UsageError
from layerproof.settings import Settings
from layerproof.settings.loading import WORKER_CONFIG, worker_settings

# The settings that only the worker may change, each with what it does.
GUARDED = {
    "trust_remote_code": "loads code",
    "kernels.linear": "loads code",
    "kernels.mla": "loads code",
    "kernels.trusted_repos": "loads code",
    "engine.python": "loads code",
    "serving.command": "loads code",
    "serving.endpoint": "names a server to call",  # which would be sent the worker's key
    "flow.ray_address": "loads code",  # what a cluster sends back is unpickled
}


def guarded_settings(settings: Settings) -> dict[str, object]:
    """Their values by name, less those that are the default or a built-in kernel."""
    values = {name: attrgetter(name)(settings) for name in GUARDED}
    changed = {name: value for name, value in values.items() if value != attrgetter(name)(Settings())}
    return {name: value for name, value in changed.items() if not _is_built_in(name, value)}


def _is_built_in(name: str, value: object) -> bool:
    from layerproof.backends import linear, mla  # imports torch

    return value in {"kernels.linear": linear.BUILT_IN, "kernels.mla": mla.BUILT_IN}.get(name, ())


def on_this_worker(asked: Settings) -> Settings:
    """The worker's own config, under whatever the run's parameters change from the defaults."""
    own = guarded_settings(worker_settings())
    for name, value in guarded_settings(asked).items():
        if value != own.get(name):
            raise UsageError(
                f"{name} {GUARDED[name]}, so a deployment run's parameters may not set it to {value!r}. "
                f"Set it in the worker's own config, the file that {WORKER_CONFIG} names."
            )
    return worker_settings(asked.model_dump(mode="json", exclude_defaults=True))
