"""A mixture of experts in which the experts choose their tokens. `reloom.nn` is its public face."""
