"""A stand-in for NVIDIA's driver, so that real processes can share GPUs that do not exist.

`Machine` describes the GPUs and watches them from outside. A child started with `Machine.env`
loads the stand-in's `libnvidia-ml.so.1` and `libcuda.so.1` in place of the real ones.
"""

__all__ = ["GiB", "Gpu", "Machine", "MiB"]

MiB = 2**20
GiB = 2**30


def __getattr__(name):
    # Hundreds of children import `standin.cuda`, and none of them needs the compiler's imports.
    if name in ("Gpu", "Machine"):
        from . import machine

        return getattr(machine, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
