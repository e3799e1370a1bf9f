"""llama.cpp's architectures, as its build 9222 loads them."""

from reloom.layouts.gguf.architecture import Architecture
from reloom.layouts.gguf.tables import classic, dense, gemma, hybrids, mixtures

ARCHITECTURES: dict[str, Architecture] = {
    each.name: each for file in (dense, mixtures, gemma, hybrids, classic) for each in file.ARCHITECTURES
}
