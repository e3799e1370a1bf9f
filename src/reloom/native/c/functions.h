// Elementwise functions, each within a few units in the last place of its largest values.
#pragma once
#include "program.h"
#include "simd.h"

#define LOG2_E 1.442695041f
#define ROUNDER 12582912.0f  // adding 1.5 * 2^23 leaves the nearest integer in the low bits

// 2^x, for x within +-126.
INLINE Floats power_of_two(Floats x) {
    Floats rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    Floats p = (0.00132764872f * f + 0.00967554668f) * f + 0.0555071328f;
    p = ((p * f + 0.240221196f) * f + 0.693146967f) * f + 1.0f;
    return p * (Floats)(((Words)rounded << 23) + 0x3f800000);
}

// x / (1 + e^-y)
INLINE Floats times_sigmoid(Floats x, Floats y) {
    Floats power = at_least(y * -LOG2_E, splat(-64));
    return pick(power > 100.0f, splat(0), x / (1.0f + power_of_two(power)));
}

// relu(x) - |x| * tail(|x|). The polynomial is a minimax fit to log2 of the normal distribution's tail.
INLINE Floats gelu(Floats x) {
    Floats a = at_most((Floats)((Words)x & 0x7fffffff), splat(6));
    Floats p = ((2.83382305e-05f * a - 0.00072705221f) * a + 0.00794006262f) * a - 0.0531907686f;
    p = ((p * a - 0.458939203f) * a - 1.15114586f) * a - 0.999998856f;
    return at_least(x, splat(0)) - a * power_of_two(p);
}

INLINE Floats activate(int64_t activation, Floats x) {
    switch (activation) {
    case GELU: return gelu(x);
    case GELU_TANH: return times_sigmoid(x, x * (1.595769122f + 0.0713548163f * x * x));
    case RELU: return at_least(x, splat(0));
    case SILU: return times_sigmoid(x, x);
    case QUICK_GELU: return times_sigmoid(x, 1.702f * x);
    case TANH: return times_sigmoid(splat(2), 2.0f * x) - 1.0f;
    default: return x;
    }
}
