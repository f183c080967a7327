"""A cell that runs while its session is parked. Use of the GPU would hang or crash the kernel, so
the usual ways to it raise an error instead.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any

from ..._caps.import_hook import real_module
from ...errors import GpuSessionError

_GPU_PACKAGES = r"(cupy|cupyx|cupy_backends|jax|jaxlib|tensorflow|triton|pynvml|numba\.cuda)\b"
_WAYS_IN = ("_lazy_init", "synchronize", "query", "empty_cache", "mem_get_info")


@contextmanager
def host_only(code: str, names: Mapping[str, Any]) -> Iterator[None]:
    for name in (
        set(re.findall(r"(?<![\w.'\"/])[^\W\d]\w*", re.sub("#.*", "", code))) & names.keys()
    ):
        thing = names[name]
        home = thing.__name__ if isinstance(thing, ModuleType) else type(thing).__module__
        if re.match(_GPU_PACKAGES, home):  # Their compiled methods would get past `_watch`.
            raise _refusal(name)
    with ExitStack() as undo:
        if torch := real_module("torch"):
            undo.enter_context(_tensor_guard(torch))
        undo.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(_watch)
        yield


def _watch(frame: FrameType, event: str, called: Any) -> None:
    if event == "call":
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
    elif event == "c_call":
        module = getattr(called, "__module__", None) or type(called.__self__).__module__
        name = called.__name__
    else:
        return
    is_torch = module.startswith(("torch.cuda", "torch.accelerator")) and name in _WAYS_IN
    if is_torch or (module[:1] in "cjtpn" and re.match(_GPU_PACKAGES, module)):
        raise _refusal(f"{module}.{name}")


def _tensor_guard(torch: Any) -> Any:
    def is_on_gpu(thing: Any) -> bool:
        if isinstance(thing, (list, tuple)):
            return any(map(is_on_gpu, thing))
        if isinstance(thing, torch.Tensor):
            return bool(thing.is_cuda)
        return isinstance(thing, (str, torch.device)) and str(thing).startswith("cuda")

    class Guard(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name == "cuda" or (name != "__get__" and is_on_gpu([*args, *kwargs.values()])):
                raise _refusal("a tensor on the GPU")
            return function(*args, **kwargs)

    return Guard()


def _refusal(what: str) -> GpuSessionError:
    return GpuSessionError(
        f"A %%parked cell cannot use {what} while the session is parked.",
        fix="Leave %%parked out, and the cell will wait for the GPU.",
    )
