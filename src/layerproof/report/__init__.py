"""Findings, the rule catalogue, and the renderers of a report."""
