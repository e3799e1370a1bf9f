from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model

mx.disable_compile()  # On a CPU, it would start a C++ compiler for each activation.


def log_probabilities(folder, tokens):
    model, _ = load_model(Path(folder))
    logits = model(mx.array([tokens]))[0, :-1].astype(mx.float32)
    every = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return mx.take_along_axis(every, mx.array(tokens[1:])[:, None], axis=-1)[:, 0].tolist()
