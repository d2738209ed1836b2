"""The simulated GPU's half in Python. It acts only once a process imports torch or Warp."""

import importlib
import importlib.machinery
import os
import sys

if os.environ.get("SIMULATED_KERNELS") == "null":
    _STAND_INS = {"warp": "warp_null"}
else:
    _STAND_INS = {"torch": "values", "warp": "warp_values"}


class _AfterImport:
    """Imports a library's stand-in as soon as the library itself has been imported."""

    def find_spec(self, name, *_):
        if name not in _STAND_INS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                importlib.import_module(f"{__name__}.{_STAND_INS[name]}").install()

            spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.insert(0, _AfterImport())
