"""Asks the real llama.cpp one question through its C interface. The records are those of build 9222's headers.

It runs as a script of its own, because llama.cpp aborts on some files and brings its own OpenMP.
"""

import json
import os
import sys
from ctypes import CDLL, POINTER, Structure, addressof, byref, c_bool, c_char_p, c_float, c_int8, c_size_t
from ctypes import c_int32 as c_int
from ctypes import c_void_p as c_pointer


def record(*groups):
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Record", (Structure,), {"_fields_": fields})


ModelSettings = record(
    (c_pointer, "devices overrides"),
    (c_int, "gpu_layers split main_gpu"),
    (c_pointer, "shares progress progress_data keys"),
    (c_bool, "vocabulary_only mmap direct lock check repack no_host no_alloc"),
)
ContextSettings = record(
    (
        c_int,
        "length batch micro_batch sequences states threads batch_threads kind rope pooling attention flash",
    ),
    (c_int * 8, "scaling"),
    (c_pointer, "watch watch_data"),
    (c_int, "key_type value_type"),
    (c_pointer, "abort abort_data"),
    (c_bool, "embeddings offload no_timing offload_operations whole_windows unified"),
    (c_pointer, "samplers sampler_count"),
)
TowerSettings = record(
    (c_bool, "gpu timing"),
    (c_int, "threads"),
    (c_char_p, "old_marker marker"),
    (c_int, "flash"),
    (c_bool, "warm_up"),
    (c_int, "fewest most"),
    (c_pointer, "watch watch_data"),
)
Batch = record(
    (c_int, "count"),
    (POINTER(c_int), "tokens"),
    (c_pointer, "embeddings positions sequence_counts sequences"),
    (POINTER(c_int8), "wanted"),
)
Prompt = record((c_char_p, "text"), (c_bool, "add_special parse_special"))


def call(name, result, *arguments):
    function = getattr(LIBRARY, name)
    function.restype = result
    return function(*arguments)


def handle(name, *arguments):
    return c_pointer(call(name, c_pointer, *arguments) or sys.exit(f"{name} failed"))


def succeed(name, *arguments):
    if call(name, c_int, *arguments):
        sys.exit(f"{name} failed")


def load(path, vocabulary_only=False):
    settings, no_devices = call("llama_model_default_params", ModelSettings), (c_pointer * 1)()
    settings.devices, settings.vocabulary_only = addressof(no_devices), vocabulary_only
    model = handle("llama_model_load_from_file", path.encode(), settings)
    return model, handle("llama_model_get_vocab", model)


def context_for(model, length=256, embeddings=False, pooling=-1):
    """It has one thread, a float32 cache and no flash attention, so that float32 stays float32."""
    settings = call("llama_context_default_params", ContextSettings)
    settings.length = settings.batch = settings.micro_batch = max(length, 256)
    settings.threads = settings.batch_threads = 1
    settings.flash = settings.key_type = settings.value_type = 0
    settings.embeddings, settings.pooling = embeddings, pooling
    return handle("llama_init_from_model", model, settings)


def batch(ids):
    return Batch(count=len(ids), tokens=(c_int * len(ids))(*ids), wanted=(c_int8 * len(ids))(*[1] * len(ids)))


def row(name, context, number, size):
    return call(name, POINTER(c_float), context, number)[:size]


def logits(path, ids, lora=None, encoded=None):
    model, vocabulary = load(path)
    context = context_for(model, len(ids))
    if lora:
        adapters = (c_pointer * 1)(handle("llama_adapter_lora_init", model, lora.encode()))
        succeed("llama_set_adapters_lora", context, adapters, c_size_t(1), (c_float * 1)(1))
    if encoded:
        succeed("llama_encode", context, batch(encoded))
    succeed("llama_decode", context, batch(ids))
    size = call("llama_vocab_n_tokens", c_int, vocabulary)
    return [row("llama_get_logits_ith", context, place, size) for place in range(len(ids))]


def embeddings(path, ids, pooled=False):
    model, _ = load(path)
    context = context_for(model, embeddings=True, pooling=-1 if pooled else 0)
    succeed("llama_decode", context, batch(ids))
    size = call("llama_model_n_embd", c_int, model)
    if pooled:
        return [row("llama_get_embeddings_seq", context, 0, size)]
    return [row("llama_get_embeddings_ith", context, place, size) for place in range(len(ids))]


def after_image(path, projector, before, after, side, pixels):
    """Gives the logits of the last token of a prompt that has a square image between two texts."""
    model, vocabulary = load(path)
    context, settings = context_for(model), call("mtmd_context_params_default", TowerSettings)
    settings.gpu = settings.warm_up = False
    settings.threads, settings.flash = 1, 0
    tower, chunks = (
        handle("mtmd_init_from_file", projector.encode(), model, settings),
        handle("mtmd_input_chunks_init"),
    )
    images = (c_pointer * 1)(handle("mtmd_bitmap_init", side, side, bytes(pixels)))
    prompt = Prompt(before.encode() + settings.marker + after.encode(), False, True)
    succeed("mtmd_tokenize", tower, chunks, byref(prompt), images, c_size_t(1))
    succeed("mtmd_helper_eval_chunks", tower, context, chunks, 0, 0, 256, c_bool(True), byref(c_int()))
    return [row("llama_get_logits_ith", context, -1, call("llama_vocab_n_tokens", c_int, vocabulary))]


def tokens(path, texts, add_special=True):
    _, vocabulary = load(path, vocabulary_only=True)

    def ids_of(data):
        room = (c_int * (4 * len(data) + 8))()
        flags = c_bool(add_special), c_bool(True)
        return room[: call("llama_tokenize", c_int, vocabulary, data, len(data), room, len(room), *flags)]

    return [ids_of(text.encode()) for text in texts]


def end_tokens(path):
    _, vocabulary = load(path, vocabulary_only=True)
    count = call("llama_vocab_n_tokens", c_int, vocabulary)
    return [number for number in range(count) if call("llama_vocab_is_eog", c_bool, vocabulary, number)]


if __name__ == "__main__":
    LIBRARY = CDLL(
        sys.argv[1], mode=os.RTLD_LAZY
    )  # libmtmd, through which libllama's functions are found too
    call("llama_backend_init", None)
    json.dump(globals()[sys.argv[2]](**json.load(sys.stdin)), sys.stdout)
