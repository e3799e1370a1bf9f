"""A stand-in for the loaded library, which sends each call to a program that runs under qemu."""

import ctypes
import subprocess

import numpy as np

from reloom.kernels import launch, operands
from reloom.kernels.private import address_of
from reloom.native import abi
from reloom.native.library import Library


def emulated_library(name, command, monkeypatch):
    storages, alive = {}, []

    def noting(tensor):
        storage = tensor.untyped_storage()
        alive.append(storage)  # So no address is used twice, and a pointer into a tensor has one meaning.
        address = address_of(tensor)
        storages[address] = address - tensor.storage_offset() * tensor.element_size(), storage.nbytes()
        return address

    for module in launch, operands:
        monkeypatch.setattr(module, "address_of", noting)

    def run(call):
        steps = (abi.Step * call.step_count).from_address(call.steps)
        names = ("argument", "score_bias", "relative_keys", "relative_queries")
        tensors = 1 + max(getattr(step, name) for step in steps for name in names)
        image, offsets, pointers = bytearray(call), {}, []

        def add(start, size):
            if (start, size) not in offsets:
                offsets[start, size] = len(image)
                image.extend(ctypes.string_at(start, size) + bytes(-size % 8))
            return offsets[start, size]

        def relocate(offset, region=None):
            if address := int.from_bytes(image[offset : offset + 8], "little"):
                start, size = (
                    region
                    or storages.get(address)
                    or next(
                        (start, size)
                        for start, size in reversed(storages.values())
                        if start <= address < start + size
                    )
                )
                image[offset : offset + 8] = (add(start, size) + address - start).to_bytes(8, "little")
                pointers.append(offset)
                return start, size
            return None

        at_steps = offsets[relocate(abi.Call.steps.offset, (call.steps, ctypes.sizeof(steps)))]
        record = 8 * abi.ARGUMENT_WORDS
        at_tensors = offsets[relocate(abi.Call.arguments.offset, (call.arguments, record * tensors))]
        relocate(abi.Call.places.offset)
        relocate(abi.Call.starts.offset)
        for number in range(len(steps)):
            for field in "weight", "bias", "gain", "block_scales", "block_sums", "outlier_weights":
                relocate(at_steps + number * ctypes.sizeof(abi.Step) + getattr(abi.Step, field).offset)
        regions = [relocate(at_tensors + number * record) for number in range(tensors)]

        request = np.array([len(image), len(pointers), *pointers], np.int64).tobytes() + image
        answer = subprocess.run([*command, "run"], input=request, stdout=subprocess.PIPE, check=True).stdout
        for start, size in {regions[step.argument] for step in steps if step.kind == abi.STORE}:
            ctypes.memmove(start, answer[offsets[start, size] :][:size], size)

    return Library(name, name == "neon_mmla", False, lambda call: 0, run, lambda *facts: 0)
