"""Settings of downloads and shards."""

from layerproof.settings.fields import Section


class StorageSettings(Section):
    delete_original: bool = False
    """Free a hub download's files as their shards are verified. Never touches a local folder or the hub cache."""
