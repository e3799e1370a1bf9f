"""One encoder engine in a process of its own, driven by encoders.py.

Each engine is a function from token ids and a mask, as arrays, to the last hidden state. Peers run in
another environment, so this file imports nothing of reloom's at the top.
"""

import copy
import os
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from benchmarks.fuse.workers import exports_of, serve, timed

INPUTS = ["input_ids", "attention_mask"]


def load(name, attention="sdpa"):
    model = AutoModel.from_pretrained(name, attn_implementation=attention, add_pooling_layer=False)
    # A copy, so that no engine reads its weights from a mapped file.
    return copy.deepcopy(model).eval()


def calling(model):
    return lambda ids, mask: model(torch.from_numpy(ids), attention_mask=torch.from_numpy(mask))[0]


def sdpa(name, precision, threads, folder):
    return calling(load(name))


def sorted_sdpa(name, precision, threads, folder):
    """Stock SDPA on length-sorted batches of four, the best that can be done without any library."""
    model = load(name)
    run = calling(model)

    def in_fours(ids, mask):
        lengths = mask.sum(axis=1)
        if lengths.min() == ids.shape[1]:
            return run(ids, mask)
        hidden = torch.zeros(*ids.shape, model.config.hidden_size, dtype=model.dtype)
        for rows in np.array_split(lengths.argsort(), -(-len(ids) // 4)):
            width = lengths[rows].max()
            hidden[rows, :width] = run(ids[rows, :width], mask[rows, :width])
        return hidden

    return in_fours


def reloom(name, precision, threads, folder, skip_padding=True):
    """Skips padding, as `fuse` does by itself under a classifier or masked pooling."""
    from reloom import fuse

    return calling(
        fuse(load(name), skip_padding=skip_padding, precision=None if precision == "float32" else precision)
    )


def reloom_default(name, precision, threads, folder):
    return reloom(name, precision, threads, folder, skip_padding=None)


def reloom_torch(name, precision, threads, folder):
    """reloom as it is installed without a compiler."""
    os.environ["RELOOM_KERNELS"] = "torch"
    return reloom(name, precision, threads, folder)


def bettertransformer(name, precision, threads, folder):
    from optimum.bettertransformer import BetterTransformer

    return calling(BetterTransformer.transform(load(name, "eager")))


class Exportable(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        # With padding, so that tracing keeps the mask.
        self.example = (torch.ones(2, 8, dtype=torch.long), torch.ones(2, 8, dtype=torch.long).tril(6))

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask)[0]


def onnxruntime(name, precision, threads, folder):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    path = folder / "optimised.onnx"
    if not path.exists():
        model, plain = Exportable(load(name, attention="eager")).eval(), folder / "plain.onnx"
        axes = {each: {0: "batch", 1: "length"} for each in INPUTS}
        torch.onnx.export(
            model, model.example, plain, input_names=INPUTS, dynamic_axes=axes, opset_version=17, dynamo=False
        )
        config = model.model.config
        optimised = optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size)
        optimised.save_model_to_file(str(path))
        plain.unlink()
    if precision == "int8":
        unrounded, path = path, folder / "int8.onnx"
        if not path.exists():
            quantize_dynamic(unrounded, path, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(INPUTS, arrays, strict=True)))[0]


def openvino(name, precision, threads, folder):
    import openvino

    path = folder / "openvino.xml"
    if not path.exists():
        model = Exportable(load(name)).eval()
        converted = openvino.convert_model(model, example_input=model.example)
        openvino.save_model(converted, path, compress_to_fp16=False)
    if precision == "int8":
        unrounded, path = path, folder / "openvino-int8.xml"
        if not path.exists():
            import nncf

            # Static scales, as is usual for OpenVINO. Random tokens calibrate them well enough to be timed.
            ids = np.random.default_rng(0).integers(1000, 30000, (8, 1, 32))
            samples = nncf.Dataset([(each, np.ones_like(each)) for each in ids])
            options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(ids)}
            quantised = nncf.quantize(openvino.Core().read_model(unrounded), samples, **options)
            openvino.save_model(quantised, path, compress_to_fp16=False)
    # Beside int8, OpenVINO is left to pick bfloat16 for the rest where that is faster.
    hint = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
    settings = hint | {"INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def ctranslate2(name, precision, threads, folder):
    import ctranslate2

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, model_class, path, **options):
            return model_class.from_pretrained(path)  # its keywords are those of a later transformers

    path = folder / "ctranslate2"
    if not path.exists():
        Converter(name).convert(str(path))
    encoder = ctranslate2.Encoder(str(path), compute_type=precision, intra_threads=threads)

    def run(ids, mask):
        sequences = [row[:length].tolist() for row, length in zip(ids, mask.sum(axis=1), strict=True)]
        return np.array(encoder.forward_batch(sequences).last_hidden_state)

    return run


def start(engine, threads):
    torch.set_num_threads(int(threads))
    loaded = []

    def respond(request):
        """A model's name and a precision load it, and a path times the batches in that file."""
        if isinstance(request, str):
            return time_batches(engine, loaded[0], Path(request))
        loaded.clear()
        name, precision = request
        loaded.append(globals()[engine](name, precision, int(threads), exports_of(name)))
        return None

    return respond


@torch.inference_mode()
def time_batches(engine, run, path):
    """Gives the seconds that each batch takes. The last one's output is saved beside the file."""
    seconds = []
    for ids, mask in list(np.load(path).values()):
        taken, hidden = timed(run, ids, mask)
        seconds.append(taken)
    np.save(path.with_name(f"{engine}.npy"), torch.as_tensor(hidden).float().numpy()[mask.astype(bool)])
    return seconds


if __name__ == "__main__":
    serve(start)
