"""import-linter holds the rooms to their order, and this holds the files within them."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

from reloom.families import FAMILIES
from reloom.layouts.registry import LAYOUTS
from reloom.model.deferred import import_deferred
from reloom.model.remarks import DIFFERENCES


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("reloom", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 300


def test_megatron_lists_no_encoder_whose_embedding_is_normed():
    fixed = [FAMILIES[name].fixed for name in LAYOUTS["megatron"].families]
    assert not any(each["kind"] == "encoder" and each.get("embedding_norm") for each in fixed)


def test_a_fresh_process_knows_every_setting_and_difference_without_importing_every_layout():
    script = """
import sys, reloom.converting, reloom.making
from reloom.model.blocks.base import _KINDS
from reloom.model.remarks import accepted_names
assert "reloom.layouts.megatron.writing" not in sys.modules
kinds = len(_KINDS)
accepted_names(sys.argv[1:])
assert len(_KINDS) == kinds
"""
    import_deferred()
    subprocess.run([sys.executable, "-c", script, *DIFFERENCES], check=True)
