/* Elementwise activation functions. All are built from `exponential`, so they have the same bits on every
 * instruction set that fuses multiply-add. */

INLINE vec at_most(vec x, float limit) { return choose(x > splat(limit), splat(limit), x); }

/* value * sigmoid(x) */
INLINE vec times_sigmoid(vec value, vec x) { return value / (splat(1.0f) + exponential(-VECTOR_MAX(x, splat(-80.0f)))); }

/* x * P(x), where P is the normal distribution function, to within 1e-6. That is max(x, 0) - |x| * P(-|x|), and the
 * polynomial is a minimax fit of log P(-|x|). It keeps falling, so large inputs need no clamp. */
INLINE vec exact_gelu(vec x) {
    static const float terms[] = {0.00500768842f, -0.0361808799f, -0.318545491f, -0.797809482f, -0.693151355f};
    vec magnitude = (vec)((ivec)x & INT32_MAX), logarithm = splat(-0.000341210864f);
    UNROLLED for (int term = 0; term < 5; term++) logarithm = VECTOR_FMA(logarithm, magnitude, splat(terms[term]));
    return VECTOR_FMA(-magnitude, exponential(logarithm), VECTOR_MAX(x, splat(0)));
}

/* value * activation(gate) */
INLINE vec gated(const dm_activation *activation, vec gate, vec value) {
    switch (activation->kind) {
    case DM_SILU: return value * times_sigmoid(gate, gate);
    case DM_SIGMOID: return times_sigmoid(value, gate);
    case DM_GELU: /* The usual approximation, since (1 + tanh(x)) / 2 is sigmoid(2x). */
        return value * times_sigmoid(gate, gate * splat(1.5957691216f) * (splat(1.0f) + splat(0.044715f) * gate * gate));
    case DM_EXACT_GELU: return value * exact_gelu(gate);
    case DM_CLAMPED_SILU:
        gate = at_most(gate, activation->limit);
        value = -at_most(-at_most(value, activation->limit), activation->limit);
        return (value + splat(1.0f)) * times_sigmoid(gate, gate * splat(activation->alpha));
    default: return value * gate;
    }
}

INLINE vec soft_cap(vec x, float cap) {
    vec grown = exponential(at_most(x * splat(2 / cap), 80.0f));
    return splat(cap) * ((grown - splat(1.0f)) / (grown + splat(1.0f)));
}

/* log(1 + e^x), by the series log(1 + u) = 2 atanh(u / (2 + u)). */
INLINE float softplus(float x) {
    float u = scalar_exponential(-fabsf(x)), z = u / (2 + u), series = 0;
    UNROLLED for (int power = 15; power > 0; power -= 2) series = series * (z * z) + 1.0f / power;
    return (x > 0 ? x : 0) + 2 * z * series;
}
