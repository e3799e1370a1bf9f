"""Flags for a tiny model of each kind that needs stand-ins for kernels."""

_DECODER = """--hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --max-position-embeddings 64
    --padded-vocab-size 128 --normalization RMSNorm --untie-embeddings-and-output-weights"""
_GROUPED = "--group-query-attention --num-query-groups 2 --kv-channels 12"
_GATED = "--swiglu --disable-bias-linear --position-embedding-type rope"
_EXPERTS = "--num-experts 6 --moe-router-topk 2 --moe-ffn-hidden-size 20"
_SIGMOID = """--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-shared-expert-intermediate-size 28"""
_LATENT = f"""{_DECODER} {_GATED} {_EXPERTS} {_SIGMOID} --num-layers 4 --moe-layer-freq [0,1,1,1]
    --multi-latent-attention --qk-layernorm --kv-lora-rank 14 --qk-head-dim 10 --qk-pos-emb-head-dim 8
    --v-head-dim 6 --rope-type yarn --rotary-scaling-factor 4"""
_MAMBA = f"""{_DECODER} {_GROUPED} --position-embedding-type none --squared-relu --disable-bias-linear
    --mamba-num-heads 8 --mamba-head-dim 6 --mamba-num-groups 4 --mamba-state-dim 5"""

KINDS = {
    "gpt-oss": f"""{_DECODER} {_GROUPED} {_EXPERTS} --num-layers 4 --softmax-type learnable
        --window-size 4,0 --window-attn-skip-freq 2 --position-embedding-type yarn --rotary-base 150000
        --rotary-scaling-factor 32 --yarn-original-max-position-embeddings 4096 --yarn-beta-fast 32
        --yarn-beta-slow 1 --no-yarn-correction-range-round-to-int --quick-geglu --glu-linear-offset 1
        --activation-func-clamp-value 7 --no-bias-dropout-fusion""",
    "gated DeltaNet": f"""{_DECODER} {_GROUPED} {_GATED} {_EXPERTS} --num-layers 4 --rotary-percent 0.5
        --experimental-attention-variant gated_delta_net --linear-attention-freq 2 --linear-conv-kernel-dim 3
        --linear-key-head-dim 6 --linear-value-head-dim 10 --linear-num-key-heads 2 --linear-num-value-heads 4
        --attention-output-gate --qk-layernorm --apply-layernorm-1p --moe-shared-expert-intermediate-size 28
        --moe-shared-expert-gate --mtp-num-layers 1""",
    "latent attention": f"{_LATENT} --q-lora-rank 18 --mtp-num-layers 1",
    "latent attention without a query rank": _LATENT,
    "Mamba-2": f"{_MAMBA} --hybrid-layer-pattern M-M*M-",
    "Mamba-2 with experts": f"{_MAMBA} {_EXPERTS} {_SIGMOID} --hybrid-layer-pattern MEM*ME",
    "sparse attention": f"""{_LATENT} --q-lora-rank 18 --experimental-attention-variant dsa
        --dsa-indexer-n-heads 3 --dsa-indexer-head-dim 16 --dsa-indexer-topk 5 --no-rope-fusion""",
}
