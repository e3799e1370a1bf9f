"""Compiled code, without torch: `c/` holds it, `build` compiles it, and `library` loads it."""
