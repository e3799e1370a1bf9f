"""Compiles the native kernels when a wheel is built, or in place for an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        kernels = runpy.run_path(str(Path(self.root, "src/reloom/native/build.py")))
        self.scratch = tempfile.TemporaryDirectory()
        folder = kernels["LIBRARIES"] if version == "editable" else Path(self.scratch.name)
        if failure := kernels["build"](folder):
            self.app.display_warning(f"reloom is installed without its native kernels: {failure}")
        if version != "editable":
            build_data["force_include"][str(folder)] = "reloom/native/lib"
            if not failure:  # the libraries do not use Python's C interface
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
