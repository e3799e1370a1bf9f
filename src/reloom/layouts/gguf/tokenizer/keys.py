"""The names and numbers that GGUF has for a tokenizer."""

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE_TOKEN = range(1, 7)  # They are SentencePiece's too.
SPACE = "\u2581"  # SentencePiece writes a space so.
PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
# transformers' roles. llama.cpp misspells one.
ROLES = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
END_KEYS = ("eos_token_id", "eom_token_id", "eot_token_id")
# llama.cpp strips the spaces after all special tokens but these three if the model's name has `phi3` in it.
STRIPPING_NAME, UNSTRIPPED = "phi3", frozenset({"<unk>", "<s>", "<|endoftext|>"})
