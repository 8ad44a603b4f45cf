"""The tokenizer, the chat template and the stop tokens."""
