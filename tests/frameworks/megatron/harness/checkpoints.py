"""Looks into a checkpoint, and makes loud what Megatron's loader passes over."""

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories

from .weights import sharded_state

RANK_FILE = "model_optim_rng.pt"


def iteration_folder(root):
    latest = (root / "latest_checkpointed_iteration.txt").read_text().strip()
    return root / (latest if latest == "release" else f"iter_{int(latest):07d}")


def is_torch_dist(folder):
    return dist_checkpointing.check_is_distributed_checkpoint(str(folder))


def holds_bert(folder):
    """No flag tells: Megatron-LM has one script for BERT and another for GPT."""
    if is_torch_dist(folder):
        names = dist_checkpointing.load_tensors_metadata(str(folder))
    else:
        state = torch.load(min(folder.glob(f"mp_rank_*/{RANK_FILE}")), "cpu", weights_only=False, mmap=True)
        names = state["model" if "model" in state else "model0"]
    return any(name.startswith("encoder.") for name in names)


class Audit:
    """Call `watch` on each chunk before the load, and `check` after it."""

    def __init__(self):
        self.chunks, self.missing, self.unexpected = [], set(), set()

    def watch(self, chunk):
        self.chunks.append(chunk)
        for parameter in chunk.parameters():
            parameter.data.fill_(torch.nan)
        chunk.register_load_state_dict_post_hook(self._note)

    def _note(self, chunk, keys):
        self.missing.update(key for key in keys.missing_keys if "_extra_state" not in key)
        self.unexpected.update(key for key in keys.unexpected_keys if "_extra_state" not in key)

    def check(self, folder):
        for chunk in self.chunks:
            self.missing.update(name for name, value in chunk.named_parameters() if value.isnan().any())
        if is_torch_dist(folder):
            self.unexpected.update(self._unread(folder))
        assert not (self.missing or self.unexpected), (
            f"missing weights: {sorted(self.missing)}; unexpected weights: {sorted(self.unexpected)}"
        )

    def _unread(self, folder):
        """The stored weights that no rank asked for, but for second names of those that one did."""
        # The loader asks for keys in the form that the checkpoint declares.
        declared = dist_checkpointing.load_content_metadata(str(folder)) or {}
        wanted = {number: sharded_state(chunk, **declared) for number, chunk in enumerate(self.chunks)}
        apply_factories(wanted)
        by_rank = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, {getattr(s, "key", None) for s in nested_values(wanted)})
        stored = dist_checkpointing.load_tensors_metadata(str(folder))
        weights = {key: shard for key, shard in stored.items() if "optimizer." not in key}
        read = weights.keys() & set().union(*by_rank)
        if not (spare := weights.keys() - read):
            return []
        values = dist_checkpointing.load(weights, str(folder), validate_access_integrity=False)
        return [key for key in spare if not any(torch.equal(values[key], values[twin]) for twin in read)]
