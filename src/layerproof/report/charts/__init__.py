"""The charts of a report and of a series, as SVG."""
