"""The simulated GPU's half in Python. It acts only once a process imports torch or Warp."""

import importlib
import importlib.machinery
import os
import sys

_KERNELS = os.environ.get("SIMULATED_KERNELS") or "values"
_STAND_INS = {
    "values": {"torch": "values", "warp": "warp_values"},
    "interpreted": {"torch": "interpreted", "torch._inductor.compile_fx": "constants", "warp": "warp_values"},
    "null": {"torch._inductor.compile_fx": "constants", "warp": "warp_null"},
}[_KERNELS]
if _KERNELS == "interpreted":
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


class _AfterImport:
    """Imports a library's stand-in as soon as the library itself has been imported."""

    def find_spec(self, name, path, *_):
        if name not in _STAND_INS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                importlib.import_module(f"{__name__}.{_STAND_INS[name]}").install()

            spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.insert(0, _AfterImport())
