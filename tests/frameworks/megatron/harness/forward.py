"""One batch through the pipeline. Every data-parallel and expert rank gets the same batch."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.bert.bert_model import BertModel


@torch.no_grad()
def run_pipeline(chunks, inputs):
    """The outputs on the ranks of the last stage, and None on the others."""
    outputs = None
    for chunk in chunks:
        chunk.eval()
        if not chunk.pre_process:
            received = [None]
            torch.distributed.recv_object_list(
                received, parallel_state.get_pipeline_model_parallel_prev_rank()
            )
            chunk.set_input_tensor(received[0])
        outputs = _run_bert(chunk, inputs) if isinstance(chunk, BertModel) else _run_gpt(chunk, inputs)
        if not chunk.post_process:
            torch.distributed.send_object_list(
                [outputs], parallel_state.get_pipeline_model_parallel_next_rank()
            )
    return outputs if chunks[-1].post_process else None


def _run_gpt(chunk, inputs):
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    positions = torch.arange(length).expand_as(tokens).contiguous()
    forbidden = torch.ones(length, length).triu(1).bool() | (_padding_mask(inputs) == 0)[:, None, None, :]
    if getattr(chunk.config, "csa_compress_ratios", None):  # DeepSeek-V4's attention takes no mask
        forbidden = None
    if not chunk.post_process:
        return chunk(tokens, positions, forbidden)

    if not chunk.config.mtp_num_layers:
        return {"logits": whole_vocabulary(chunk(tokens, positions, forbidden), chunk.output_layer)}

    # With multi-token prediction the model wants labels and returns a loss, so listen at the output layer.
    heard = []
    chunk.output_layer.register_forward_hook(lambda layer, args, output: heard.append(output[0].clone()))
    chunk(tokens, positions, forbidden, labels=tokens)
    *predictions, main = (whole_vocabulary(logits.transpose(0, 1)) for logits in heard)
    outputs = {"logits": main}
    for depth, logits in enumerate(predictions, 1):
        outputs["mtp_logits" if depth == 1 else f"mtp_logits_{depth}"] = logits
    return outputs


def _run_bert(chunk, inputs):
    tokens = inputs["input_ids"]
    token_types = inputs.get("token_type_ids", torch.zeros_like(tokens)) if chunk.add_binary_head else None
    outputs = chunk(tokens, _padding_mask(inputs), tokentype_ids=token_types)
    if not chunk.post_process:
        return outputs
    logits, binary = outputs
    binary_head = {} if binary is None else {"seq_relationship_logits": binary}
    return {"prediction_logits": whole_vocabulary(logits)} | binary_head


def _padding_mask(inputs):
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))


def whole_vocabulary(logits, layer=None):
    if getattr(layer, "gather_output", False):
        return logits
    return tensor_parallel.gather_from_tensor_model_parallel_region(logits.contiguous())
