"""Caches, decorators, a registry and a lock, all made at the top."""

import contextlib
import functools
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

MODELS = {}
WORD = re.compile(r"\w+")
lock = threading.Lock()
local = threading.local()


def register(name):
    def add(cls):
        MODELS[name] = cls
        return cls

    return add


def counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        with lock:
            wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


@contextlib.contextmanager
def stage(name):
    local.stage = name
    print("begin", name)
    yield
    print("end", local.stage)


@functools.lru_cache(maxsize=32)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.cache
def vocabulary():
    print("reading the vocabulary")
    return WORD.findall("a few words")


@functools.singledispatch
def size(thing):
    return 1


@size.register
def _(thing: list):
    return sum(map(size, thing))


@register("bag")
class BagOfWords:
    @functools.cached_property
    def width(self):
        return size(vocabulary())

    @staticmethod
    @functools.lru_cache
    def scale(rate):
        return 2 * rate


@counted
def score(model, rate):
    return model.width * model.scale(rate) * fibonacci(10)


def train(rate):
    model = MODELS["bag"]()
    print(model.width, vocabulary(), inspect.signature(score))
    print(inspect.getsource(BagOfWords))
    with stage("scoring"), ThreadPoolExecutor(2) as threads:
        scores = list(threads.map(functools.partial(score, model), [rate, 2 * rate]))
    print(score.calls, fibonacci.cache_parameters())
    return sum(scores)


if __name__ == "__main__":
    print("result", train(0.1))
