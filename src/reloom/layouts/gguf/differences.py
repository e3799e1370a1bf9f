"""The ways in which llama.cpp would not run the source's model."""

from reloom.model.remarks import Difference

IGNORED_SETTING = Difference(
    "gguf-setting",
    "llama.cpp has no key for a setting, such as Mistral's sliding window, and would compute without it.",
    "Change the setting with `--set` if the model does not depend on it. A window is idle within that many tokens.",
)
OTHER_TOKENIZER = Difference(
    "gguf-tokenizer",
    "llama.cpp would split text or stop otherwise than the tokenizer, or a GGUF file's tokenizer cannot be rebuilt.",
    "Accept it if you pass token ids yourself. In reading, `--config FOLDER` brings the original tokenizer.",
)
