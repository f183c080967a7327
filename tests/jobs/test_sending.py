"""A task can use what a fork of its script could, or else the error names the object."""

import pytest

from .scripts import printed_by


@pytest.fixture
def lab(build):
    return build(1)


def test_what_scripts_keep_in_globals_arrives(lab):
    assert printed_by(
        lab,
        """
        import dataclasses, functools, inspect, pickle, threading, types, typing
        from os import environ
        import xml.dom

        class Settings(types.ModuleType): pass
        xml.dom.__class__ = Settings  # As torch.backends.cudnn is.
        lock, local, Id = threading.Lock(), threading.local(), typing.NewType("Id", int)
        local.depth = 3

        @functools.lru_cache(maxsize=50)
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def show(thing): return "thing"
        @show.register
        def _(thing: int): return "int"
        show(1)

        @dataclasses.dataclass
        class Config:
            number: Id
            @functools.cached_property
            def double(self): return 2 * self.number

        def task(config):
            with lock:
                print(xml.dom.XML_NAMESPACE[:4], local.depth, environ is os.environ)
            print(fibonacci(30), fibonacci.cache_info().misses, show(1), show(""))
            print(pickle.loads(pickle.dumps(config)).double, inspect.getsource(Config).split()[2])
            print(dataclasses.fields(config)[0].default is dataclasses.MISSING)
        in_task(task, Config(4))
        """,
    ) == ["http 3 True", "832040 31 int thing", "8 Config:", "True"]


def test_an_enum_keeps_its_aliases_and_its_members_attributes(lab):
    assert printed_by(
        lab,
        """
        import enum
        class Split(enum.Enum):
            TRAIN = ("train", 0.8)
            DEFAULT = ("train", 0.8)
            def __init__(self, folder, share): self.share = share
        class Loss(str, enum.Enum):
            def __new__(cls, value, title):
                member = str.__new__(cls, value)
                member._value_, member.title_ = value, title
                return member
            MSE = "mse", "squared"
        class Augment(enum.Flag):
            FLIP, CROP, BOTH = 1, 2, 3
        def task():
            print(Split.DEFAULT.share, *Split.__members__, Loss("mse").title_, Augment(3).name)
            return Split.DEFAULT
        print(in_task(task) is Split.TRAIN)
        """,
    ) == ["0.8 TRAIN DEFAULT squared BOTH", "True"]


def test_a_result_leaves_the_scripts_classes_and_globals_as_they_are(lab):
    assert printed_by(
        lab,
        """
        scale = 1
        class Score:
            def value(self): return scale
        def task():
            global scale
            scale = 2
            return Score(), task, lambda: scale
        score, function, closure = in_task(task)
        print(scale, closure(), type(score) is Score, function is task)
        scale = 3
        print(score.value())
        """,
    ) == ["1 2 True True", "3"]


def test_a_class_can_be_chosen_by_its_name(lab):
    assert printed_by(
        lab,
        """
        import math
        width, rows = 8, (n for n in "ab")
        class Net: depth = 2
        def unused(): return next(rows)
        def task(name): return globals()[name].depth, eval("math.isqrt(2 * width)")
        print(in_task(task, "Net"))
        """,
    ) == ["(2, 4)"]


def test_open_files_are_shared(lab):
    printed_by(
        lab,
        """
        log, data = open("log", "w"), open("script.py", "rb")
        log.write("before\\n")
        data.read(1)
        in_task(lambda: print(data.read(6).decode(), file=log))
        log.write("after\\n")
        log.close()
        """,
    )
    assert (lab.folder / "log").read_text() == "before\nimport\nafter\n"


LOAD_BY_PATH = """
        import importlib.util
        spec = importlib.util.spec_from_file_location("plugin", "plugins/first.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
"""


def write_plugin(lab):
    (lab.folder / "plugins").mkdir()
    (lab.folder / "plugins/first.py").write_text("class Model: size = 7\n")


def test_a_module_that_was_loaded_by_its_path_arrives(lab):
    write_plugin(lab)
    code = """
        size, model = in_task(lambda model: (plugin.Model.size, model), plugin.Model())
        print(size, type(model) is plugin.Model)
        """
    assert printed_by(lab, LOAD_BY_PATH + code) == ["7 True"]


@pytest.mark.parametrize(
    "method", ["spawn", *(pytest.param(m, marks=pytest.mark.slow) for m in ("fork", "forkserver"))]
)
def test_a_tasks_own_children_get_the_scripts_definitions(lab, method):
    write_plugin(lab)
    code = f"""
        import collections, multiprocessing
        offset, Row = 10, collections.namedtuple("Row", "value file")
        class Rows:
            def get(self, n): return Row(n + offset, os.path.basename(__file__))
        def main(rows, model, queue): queue.put(rows.get(model.size))
        def task():
            context = multiprocessing.get_context({method!r})
            queue = context.Queue()
            context.Process(target=main, args=(Rows(), plugin.Model(), queue)).start()
            with context.Pool(1) as pool:
                return [queue.get(timeout=60), *pool.map(Rows().get, [1, 2])]
        rows = in_task(task)
        print([row.value for row in rows], rows[0].file, type(rows[0]) is Row)
        """
    assert printed_by(lab, LOAD_BY_PATH + code) == ["[17, 11, 12] script.py True"]


def test_what_cannot_be_sent_is_named_with_the_way_out(lab):
    in_global, in_argument, in_result = printed_by(
        lab,
        """
        import queue, sqlite3, types
        state = types.SimpleNamespace(stores={"runs": sqlite3.connect(":memory:")})
        def save(): state.stores["runs"].commit()
        def train(): save()
        def rows(): return {"rows": (n for n in "ab")}
        for call in ([train], [print, 1, queue.Queue()], [rows]):
            try:
                in_task(*call)
            except TypeError as error:
                print(" ".join(str(error).split()))
        """,
    )
    assert "the global state.stores['runs'] that save() uses (sqlite3.Connection)" in in_global
    assert "Create it inside the task" in in_global
    assert "args[1]." in in_argument
    assert "multiprocessing.Manager()" in in_argument
    assert "the task's result['rows'] (generator)" in in_result
    assert len(lab.history()) == 1


def test_an_exception_keeps_its_type_text_and_attributes(lab):
    assert printed_by(
        lab,
        """
        import dataclasses
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"loss {loss} at step {step}")
                self.step, self.batches = step, (n for n in "ab")
        class Missing(FileNotFoundError):
            __slots__ = ("split",)
            def __init__(self, *, split):
                super().__init__(2, "No data", f"{split}.bin")
                self.split = split
        class Wordy(ValueError):
            def __init__(self, name): super().__init__(f"bad {name}")
        def throw(make): raise make()
        with Executor(0.25) as pool:
            makers = lambda: Diverged(3, 9.5), lambda: Missing(split="val"), lambda: Wordy("rate")
            futures = [pool.submit(throw, make) for make in makers]
        diverged, missing, wordy = (future.exception() for future in futures)
        print(type(diverged) is Diverged, diverged, diverged.step, diverged.batches[:10])
        print(type(missing) is Missing, missing, missing.split)
        print(wordy)
        """,
    ) == [
        "True loss 9.5 at step 3 3 <generator",
        "True [Errno 2] No data: 'val.bin' val",
        "bad rate",
    ]
