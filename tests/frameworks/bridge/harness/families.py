"""What the tests of families ask of Bridge, beyond `jobs`."""

from functools import partialmethod

import torch
from megatron.bridge.models.glm_vl.modeling_glm_45v import GLM45VModel
from megatron.bridge.training import checkpointing

from tests.frameworks.bridge.harness import jobs


def outputs(inputs, rank_files=None, labels=0, **arguments):
    """With `rank_files`, the weights come from those. Bridge's own loader does not read them.

    With `labels`, the model gets Bridge's own value head before it is loaded.
    """
    plain_load = checkpointing._load_model_weights_from_checkpoint

    def load_classifier(path, chunks, **options):
        from megatron.bridge.models.common.heads import create_value_head_hook  # which 0.6.2 lacks

        [model] = jobs.unwrap_model(chunks)
        create_value_head_hook(model.config.hidden_size, False, labels)([model])
        model.output_layer.weight.data.fill_(torch.nan)
        return plain_load(path, chunks, **options)

    def load(path, chunks, **options):
        file = sorted(rank_files.glob("*/mp_rank_*/*.pt"))[torch.distributed.get_rank()]
        [model] = jobs.unwrap_model(chunks)
        stored = torch.load(file, weights_only=False)["model"]
        weights = {name: value for name, value in stored.items() if value is not None}
        misfits = model.load_state_dict(weights, strict=False)
        assert [name for names in misfits for name in names if "_extra_state" not in name] == []

    if rank_files:
        checkpointing._load_model_weights_from_checkpoint = load
    if labels:
        checkpointing._load_model_weights_from_checkpoint = load_classifier
    # This one model has to be told where the images are.
    GLM45VModel.forward = partialmethod(
        GLM45VModel.forward, mm_token_type_ids=inputs.get("mm_token_type_ids")
    )
    return jobs.outputs(hf_config=None, inputs=inputs, **arguments)
