"""One tree of settings, each default stated once. Flags win over a YAML file, which wins over the defaults."""

from layerproof.settings.loading import load_settings
from layerproof.settings.tree import Settings

__all__ = ["Settings", "load_settings"]
