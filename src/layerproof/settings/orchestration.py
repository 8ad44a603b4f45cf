"""Settings that only the Prefect flows read."""

from layerproof.settings.fields import Section


class FlowSettings(Section):
    pass
