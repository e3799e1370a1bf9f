"""The tuned arithmetic, and every use of a private torch name.

A `program` is a list of steps for the native kernels, built from `operands`, and `launch` runs it in one call.
`fast_linear` uses oneDNN instead, and `choice` says which of the two computes.
"""
