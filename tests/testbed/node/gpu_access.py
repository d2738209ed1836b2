"""What a container gets with a GPU, whichever of the three stand-ins hands it out."""

from tests.testbed import drivers

# As on GKE. The trainer's image has its bin/ and lib64/ on its paths.
_DRIVER = "/usr/local/nvidia"
_SITE_PACKAGES = "/opt/venv/lib/python3.11/site-packages"


def grant(gpus, driver="simulated"):
    """The container's variables, and its read-only mounts as {inside: outside}."""
    variables = {"SIMULATED_GPUS": ",".join(gpus)}
    if driver == "real":
        return variables, {_DRIVER: str(drivers.real_driver(550))}
    folder = drivers.simulated_driver()
    mounts = {_DRIVER: str(folder), f"{_SITE_PACKAGES}/simulated_gpu.pth": str(folder / "python/simulated_gpu.pth")}
    return variables | {"LD_PRELOAD": f"{_DRIVER}/lib64/libcuda.so.1"}, mounts
