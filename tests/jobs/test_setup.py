"""What a script has set up holds in its tasks, and their output appears as it is printed."""

import pytest

from gpusession import Executor, InvalidRequestError

from .scripts import printed_by, run_script


@pytest.fixture
def lab(build):
    return build(1)


@pytest.mark.parametrize("preload", [None, pytest.param("json", marks=pytest.mark.slow)])
def test_each_log_handler_gets_a_tasks_records_once(lab, preload):
    (lab.folder / "helper.py").write_text(
        "import logging, sys\n"
        "log = logging.getLogger('helper')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
    )
    done = run_script(
        lab,
        f"""
        import logging, helper
        class Memory(logging.Handler):
            def emit(self, record): kept.append(record.getMessage())
        kept = []
        handlers = [logging.StreamHandler(), logging.FileHandler("log", "w"), Memory()]
        logging.basicConfig(level="INFO", format="%(name)s %(message)s", handlers=handlers)
        logging.getLogger("noisy").setLevel("ERROR")
        def task():
            helper.log.info("epoch %d", 1)
            logging.debug("hidden")
            logging.getLogger("noisy").warning("hidden")
        logging.info("before")
        in_task(task, preload={preload!r})
        logging.info("after")
        print(kept)
        """,
    )
    assert done.stderr == "root before\nhelper epoch 1\nroot after\n"
    assert (lab.folder / "log").read_text() == done.stderr
    assert done.stdout == "epoch 1\n['before', 'epoch 1', 'after']\n"


def test_a_librarys_settings_hold_once_the_task_imports_it(lab):
    (packages := lab.folder / "site-packages").mkdir()
    (packages / "library.py").write_text(
        "import logging, sys\n"
        "log = logging.getLogger('library')\n"
        "log.setLevel('INFO')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "class Old(UserWarning): pass\n"
    )
    assert printed_by(
        lab,
        """
        sys.path.append("site-packages")
        import library, numpy, warnings
        library.log.setLevel("ERROR")
        numpy.seterr(divide="raise")
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", library.Old)
        def task():
            print("library" in sys.modules, "numpy" in sys.modules)
            import library, numpy
            library.log.info("hidden")
            library.log.error("shown")
            print(numpy.geterr()["divide"])
            warnings.warn("hidden", library.Old)
            try:
                warnings.warn("raised")
            except UserWarning as warning:
                print(warning)
        in_task(task)
        """,
    ) == ["False False", "shown", "raise", "raised"]


def test_a_task_can_use_the_scripts_manager(lab):
    assert printed_by(
        lab,
        """
        import multiprocessing
        with multiprocessing.get_context("fork").Manager() as manager:
            scores = manager.dict()
            in_task(lambda: scores.update(best=3))
            print(scores["best"])
        """,
    ) == ["3"]


def test_the_initializer_runs_under_the_lease_and_shares_the_tasks_globals(lab):
    assert printed_by(
        lab,
        """
        import gpusession
        model = None
        def load(name):
            global model
            model = name, gpusession.current().index
        print(in_task(lambda: model, initializer=load, initargs=["bert"]), model)
        try:
            in_task(print, "the task ran", initializer=lambda: 1 / 0)
        except ZeroDivisionError as error:
            print(error)
        """,
    ) == ["('bert', 0) None", "division by zero"]


@pytest.mark.parametrize("arguments", [{"initializer": 3}, {"initargs": "bert"}, {"initargs": 3}])
def test_a_bad_initializer_fails_at_construction(arguments):
    with pytest.raises(InvalidRequestError, match=next(iter(arguments))):
        Executor(**arguments)


WAIT_UNTIL_SEEN = """
        import contextlib, io, time
        def task():
            print("époque 1")
            while not os.path.exists("seen"):
                time.sleep(0.02)
            print("end", end="")
        def follow(read):
            with Executor(0.25, max_time=60) as pool:
                future = pool.submit(task)
                while "époque 1" not in read() and not future.done():
                    time.sleep(0.02)
                open("seen", "w").close()
                future.result()
                return read()
"""


def test_output_reaches_a_file_as_it_is_printed(lab):
    code = """
        os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT), 1)
        follow(lambda: open("out").read())
        """
    run_script(lab, WAIT_UNTIL_SEEN + code)
    assert (lab.folder / "out").read_text() == "époque 1\nend"


def test_output_reaches_a_replaced_stream_as_it_is_printed(lab):
    code = """
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            text = follow(stream.getvalue)
        print(repr(text))
        """
    assert printed_by(lab, WAIT_UNTIL_SEEN + code) == [repr("époque 1\nend")]


@pytest.mark.slow
def test_output_and_logs_appear_in_a_notebooks_cell(lab):
    cell = """
import gpusession, logging
logging.basicConfig(level="INFO", format="%(message)s")
with gpusession.Executor(0.25) as pool:
    pool.submit(lambda: (print("printed"), logging.info("logged"))).result()
"""
    assert printed_by(
        lab,
        f"""
        import nbclient, nbformat
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell({cell!r})])
        outputs = nbclient.execute(notebook).cells[0].outputs
        print(sorted((output.name, output.text.strip()) for output in outputs))
        """,
    ) == ["[('stderr', 'logged'), ('stdout', 'printed')]"]


def test_map_keeps_no_result_that_it_has_yielded(lab):
    assert (
        printed_by(
            lab,
            """
        import time, weakref
        class Result: pass
        def sleep():
            while not os.path.exists("gate"):
                time.sleep(0.02)
        with Executor(0.25, max_time=60) as pool:
            sleeper = pool.submit(sleep)
            for result in pool.map(lambda _: Result(), range(2)):
                reference = weakref.ref(result)
                del result
                # The thread that has set the result is on its way out.
                while reference() and not sleeper.done():
                    time.sleep(0.02)
                print(reference(), sleeper.done())
            open("gate", "w").close()
        """,
        )
        == ["None False"] * 2
    )
