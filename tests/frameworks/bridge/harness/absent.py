"""Bridge imports packages for data, diffusion and quantisation at once. None takes part in a conversion."""

import importlib
import importlib.machinery
import sys
import types

ABSENT = ("datasets", "diffusers", "megatron.energon", "modelopt", "webdataset")
# ModelOpt does nothing in these for a model that it has not changed.
IDLE = ("save_modelopt_state", "save_sharded_modelopt_state", "restore_modelopt_state")


def import_bridge():
    importlib.import_module("megatron.training.training")  # which must find that they are missing
    sys.meta_path.append(_Finder())
    importlib.import_module("megatron.bridge")


class _Finder:
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


class _Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in IDLE:
            return lambda *args, **kwargs: None

        def refuse(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} is not installed")

        return type(name, (), {"__init__": refuse})
