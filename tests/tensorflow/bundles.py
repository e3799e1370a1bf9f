"""Alters the index or the variables of a TensorFlow checkpoint."""

from contextlib import contextmanager

from reloom.containers.tf_bundle import bundle_files, read_bundle
from reloom.containers.tf_messages import message
from reloom.containers.tf_table import read_table, table_bytes
from reloom.publish.jobs import plan_jobs
from reloom.storage.location import Location
from reloom.tensor.stored import from_array


def entry(**fields):
    return message("Entry")(**fields).SerializeToString()


@contextmanager
def editing_table(index):
    table = read_table(Location.of(index))
    yield table
    index.write_bytes(table_bytes(table))


@contextmanager
def editing_variables(prefix):
    tensors = read_bundle(Location.of(f"{prefix}.index")).tensors
    held = {name: from_array(tensor.read()) for name, tensor in tensors.items()}
    yield held
    sums = {}
    for job in plan_jobs(bundle_files(prefix.name, [held])):  # one for each file, at this size
        prefix.with_name(job.file).write_bytes(b"".join(map(bytes, job.blocks(sums))))
