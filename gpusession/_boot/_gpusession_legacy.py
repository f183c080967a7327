"""Caps the frameworks of a child on Python 2.7 to 3.6, which cannot run the adapters.

It covers TensorFlow 1.x, PyTorch and Theano. CuPy and JAX are capped by their variables.
"""

import json
import os
import sys
import warnings

import _gpusession_builds as builds
import _gpusession_theano

MYPY = False
if MYPY:
    from typing import Any

_PLAN = json.loads(os.environ["GPUSESSION_CAP"])


def _warn(text):
    # type: (str) -> None
    warnings.warn("gpusession: " + text, RuntimeWarning, stacklevel=2)


def _fraction(framework):
    # type: (str) -> float
    """Return the framework's smallest limit, in whole pages, as a fraction of its GPU."""
    part = _PLAN["split"].get(framework, 1)
    page = 2**21
    pairs = zip(_PLAN["limits"], _PLAN["totals"])
    return float(
        min((limit * part // page * page + 0.5) / total for limit, total in pairs if limit)
    )


def _check_pin():
    # type: () -> None
    """Put the pin back if the script has changed it to a GPU outside the lease."""
    pinned = _PLAN["pin"]["CUDA_VISIBLE_DEVICES"]
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    allowed = pinned.split(",") + _PLAN["uuids"] + ["", "-1"]
    if value is None or any(entry.strip() not in allowed for entry in value.split(",")):
        os.environ.update(_PLAN["pin"])
        _warn("CUDA_VISIBLE_DEVICES=%r is outside this lease; set back to %s." % (value, pinned))


class IncompatibleError(Exception):
    pass


def _check_build(name, folder):
    # type: (str, str) -> None
    """Raise if a framework's build cannot run on a leased card, and warn if it may not.

    *name* is one of the framework's modules, and *folder* is where it is being looked for.
    """
    if not builds.wanted():
        return
    site = os.path.normpath(os.path.join(folder, *[os.pardir] * name.count(".")))
    build = builds.read(name.split(".")[0].replace("_core", ""), site)
    for card, capability in _PLAN.get("cards", ()):
        verdict = builds.judge_here(build, card, capability, _PLAN["driver_cuda"])
        if verdict:
            certain, _, problem, fix = verdict
            if certain:
                raise IncompatibleError("%s. %s" % (problem, fix))
            _warn("%s. %s" % (problem, fix))


def _capped_config(serialized):
    # type: (Any) -> Any
    from tensorflow.core.protobuf import config_pb2

    _check_pin()
    config = config_pb2.ConfigProto.FromString(serialized or b"")
    options = config.gpu_options
    if getattr(getattr(options, "experimental", None), "virtual_devices", None):
        _warn("TensorFlow is not held to the budget: its logical devices set their own limits.")
    elif not 0 < options.per_process_gpu_memory_fraction < _fraction("tensorflow"):
        options.per_process_gpu_memory_fraction = _fraction("tensorflow")
    options.allow_growth = True
    return config


def _new_session_options(original, target=None, config=None):
    # type: (Any, Any, Any) -> Any
    if target:  # It runs on a server, which has its own pool.
        return original(target, config)
    serialized = config.SerializeToString() if config else None
    return original(target, _capped_config(serialized))


def _list_devices(original, session_config=None):
    # type: (Any, Any) -> Any
    serialized = session_config.SerializeToString() if session_config else None
    return original(_capped_config(serialized))


def _set_context_config(original, options, config):
    # type: (Any, Any, Any) -> Any
    return original(options, _capped_config(config).SerializeToString())


def _new_server(original, definition, *rest):
    # type: (Any, Any, *Any) -> Any
    from tensorflow.core.protobuf import tensorflow_server_pb2

    server = tensorflow_server_pb2.ServerDef.FromString(definition)
    config = server.default_session_config
    config.CopyFrom(_capped_config(config.SerializeToString()))
    return original(server.SerializeToString(), *rest)


def _cap_tensorflow(module):
    # type: (Any) -> None
    from functools import partial

    if not hasattr(module, "TF_NewSessionOptions"):
        _warn("TensorFlow is not held to the budget: from 2.2 on that needs Python 3.7.")
    wrappers = [
        ("TF_NewSessionOptions", _new_session_options),
        ("TFE_ContextOptionsSetConfig", _set_context_config),
        ("TF_NewServer", _new_server),
        ("PyServer_New", _new_server),
        ("list_devices", _list_devices),
    ]  # type: list[tuple[str, Any]]
    for name, wrapper in wrappers:
        if hasattr(module, name):
            setattr(module, name, partial(wrapper, getattr(module, name)))


def _cap_torch(cuda):
    # type: (Any) -> None
    if not hasattr(cuda, "set_per_process_memory_fraction"):
        _warn("PyTorch is not held to the budget: releases before 1.8 have no memory limit.")
    elif len(_PLAN["limits"]) == 1:
        cuda._lazy_call(lambda: cuda.set_per_process_memory_fraction(_fraction("torch"), 0))
    elif not _PLAN["sole"]:
        _warn("PyTorch is not held to the budget: on several GPUs that needs Python 3.7.")


def _select_for_theano(package):
    # type: (Any) -> None
    users_flags = os.environ.get("THEANO_FLAGS", "")
    os.environ["THEANO_FLAGS"] = _gpusession_theano.flags(
        users_flags, package, _fraction("theano"), min(_PLAN["totals"])
    )
    if not _PLAN["sole"]:
        _warn(_gpusession_theano.UNCAPPED)


class _Finder(object):
    """An import hook that caps each framework as it is imported.

    It watches inner modules, since programs look for the outer ones without meaning to import them.
    """

    def __init__(self):
        # type: () -> None
        self._callbacks = {
            "tensorflow.python.pywrap_tensorflow": _cap_tensorflow,
            "tensorflow_core.python.pywrap_tensorflow": _cap_tensorflow,
            "torch.cuda": _cap_torch,
        }
        self._loading = {}  # type: dict[str, Any]

    def find_module(self, name, path=None):
        # type: (str, Any) -> Any
        if name == "theano.configparser":  # It reads the flags as it is imported.
            _check_pin()
            _select_for_theano(path)
        if name not in self._callbacks:
            return None
        _check_build(name, next(iter(path)))
        self._loading[name] = self._callbacks.pop(name)
        return self

    def load_module(self, name):
        # type: (str) -> Any
        _check_pin()
        __import__(name)
        self._loading.pop(name)(sys.modules[name])
        return sys.modules[name]


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
