def rms_norm_gated(x, gate, weight, bias, activation, eps):
    assert bias is None and activation == "sigmoid"
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight * gate.sigmoid()
