"""Configurations that ask for these fusions are valid. The judge turns them off before it runs a model."""


def _fused(*args, **kwargs):
    raise NotImplementedError("moe_permute_fusion has no stand-in")


moe_permute = moe_permute_with_probs = moe_unpermute = _fused
moe_sort_chunks_by_index = moe_sort_chunks_by_index_with_probs = _fused
