"""`--moe-router-fusion` has no stand-in, and Megatron refuses it on seeing these."""

fused_compute_score_for_moe_aux_loss = fused_moe_aux_loss = fused_topk_with_score_function = None
