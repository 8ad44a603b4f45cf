"""Every rule that layerproof can report. A module-level `Rule` in this package is in the catalogue."""
