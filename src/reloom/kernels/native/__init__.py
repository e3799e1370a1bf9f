"""reloom's own CPU kernels. `c/` holds them, `build` compiles them and `library` loads them.

A `program` is a list of steps that one call runs. It is built from `operands`, which describe weights.
"""
