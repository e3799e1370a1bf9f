"""Apex's kernel, which Megatron-Bridge counts on wherever it finds Transformer Engine."""


def wgrad_gemm_accum_fp32(inputs, output_gradient, main_gradient):
    main_gradient += output_gradient.flatten(0, -2).T.float() @ inputs.flatten(0, -2).float()


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
