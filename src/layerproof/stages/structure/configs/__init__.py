"""config.json and the other configs, by themselves and against the source's."""
