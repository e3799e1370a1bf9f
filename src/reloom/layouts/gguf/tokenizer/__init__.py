"""Between a tokenizer's files and the keys under `tokenizer.`."""
