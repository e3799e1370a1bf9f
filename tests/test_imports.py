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


def test_each_family_is_listed_under_its_own_model_type():
    assert list(FAMILIES) == [family.model_type for family in FAMILIES.values()]
    fixed = [FAMILIES[name].fixed for name in LAYOUTS["megatron"].families]
    assert not any(each["kind"] == "encoder" and each.get("embedding_norm") for each in fixed)


def test_only_the_tables_and_layouts_in_use_are_imported():
    script = """
import sys, reloom.converting
from reloom.model.remarks import accepted_names
assert not {"reloom.families.models.qwen", "reloom.layouts.megatron.writing"} & sys.modules.keys()
accepted_names(sys.argv[1:])
"""
    import_deferred()
    subprocess.run([sys.executable, "-c", script, *DIFFERENCES], check=True)
