from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm import lora
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, save_config

mx.disable_compile()  # On a CPU, it would start a C++ compiler for each activation.


def _scored(model, tokens):
    logits = model(mx.array([tokens]))[0, :-1].astype(mx.float32)
    every = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return mx.take_along_axis(every, mx.array(tokens[1:])[:, None], axis=-1)[:, 0].tolist()


def log_probabilities(folder, tokens, adapter=None):
    model, _ = load_model(Path(folder))
    return _scored(load_adapters(model, adapter) if adapter else model, tokens)


def random_adapter(folder, adapter, fine_tune_type, num_layers, lora_parameters):
    """Saves what the trainer would, with every trainable value moved at random."""
    model, _ = load_model(Path(folder))
    mx.random.seed(0)
    model.freeze()
    if fine_tune_type == "full":
        for layer in model.layers[-num_layers:]:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, num_layers, lora_parameters, use_dora=fine_tune_type == "dora")
    moved = tree_map(lambda value: value + 0.02 * mx.random.normal(value.shape), model.trainable_parameters())
    Path(adapter).mkdir()
    mx.save_safetensors(f"{adapter}/adapters.safetensors", dict(tree_flatten(moved)))
    keys = {"fine_tune_type": fine_tune_type, "num_layers": num_layers, "lora_parameters": lora_parameters}
    save_config(keys | {"model": folder}, f"{adapter}/adapter_config.json")


class _Texts(list):
    def process(self, tokens):
        return tokens, 0


def train(folder, adapter, tokens, **settings):
    """Runs the trainer of `mlx_lm.lora` on one text."""
    arguments = lora.CONFIG_DEFAULTS | {"model": folder, "adapter_path": adapter, "batch_size": 1} | settings
    lora.train_model(
        SimpleNamespace(**arguments), load_model(Path(folder))[0], _Texts([tokens]), _Texts([tokens])
    )
