"""Trains SmolLM2 under Megatron at TP 3, and hands its weights to a transformers model after every step.

The transformers model stands for an inference engine, in a process of its own. This runs on a CPU, in the environment
that `scripts/test-frameworks bridge` installs: `python -m examples.serve_while_training`. On GPUs, start `train` with
torchrun in place of the last function.
"""

import pickle
import subprocess
import sys

import torch
import transformers

import reloom

TEXT = "The quickest way from a trainer to an engine is a stream of weights."
STEPS, TP = 4, 3


def megatron_model(config):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=TP)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = TransformerConfig(
        tensor_model_parallel_size=TP,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,  # every weight is about to be filled
    )
    return GPTModel(
        settings,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=config.vocab_size,
        max_sequence_length=config.max_position_embeddings,
        position_embedding_type="rope",
        rotary_base=config.rope_parameters["rope_theta"],
        share_embeddings_and_output_weights=True,
    ).cuda()


def serve(base):
    """The engine: takes each step's weights on its input, and prints its loss on the text."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        for _ in range(STEPS):
            while pair := pickle.load(sys.stdin.buffer):
                model.get_parameter(pair[0]).copy_(torch.from_numpy(pair[1]))
            print(model(tokens, labels=tokens).loss.item(), flush=True)


def train(base):
    """Runs on each of the three ranks. Rank 0 returns both sides' losses after each step."""
    is_first = torch.distributed.get_rank() == 0
    if is_first:
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({base!r})"]
        engine = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    model = megatron_model(transformers.AutoConfig.from_pretrained(base))
    reloom.load_into(model, base)
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-3)
    tokens = transformers.AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt").input_ids.cuda()
    positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)[None]

    def loss_now():
        return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean()

    losses, loss = [], loss_now()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for name, tensor in reloom.stream(model, config=base, rank=0):  # the other ranks get nothing
            pickle.dump((name, tensor.cpu().numpy()), engine.stdin)
        loss = loss_now()
        if is_first:
            pickle.dump(None, engine.stdin)
            engine.stdin.flush()
            losses.append((loss.item(), float(engine.stdout.readline())))
    return losses


def on_a_cpu():
    from huggingface_hub import snapshot_download

    from tests.frameworks.bridge.judge import bridge_calls

    base = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    return bridge_calls("examples.serve_while_training:train", TP, base=base)[0]


if __name__ == "__main__":
    for step, (trained, served) in enumerate(on_a_cpu(), 1):
        print(f"after step {step}: Megatron's loss is {trained:.5f}, and the engine's is {served:.5f}")
