"""Settings of downloads and shards."""

from layerproof.settings.fields import Gigabytes, Section


class StorageSettings(Section):
    delete_original: bool = False
    """Free a hub download's files as their shards are verified. Never touches a local folder or the hub cache."""
    budget_gb: Gigabytes | None = None
    """After sharding, prune the least recently used downloads, shards and cached results down to this size."""
