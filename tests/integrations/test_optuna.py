"""The real Optuna, with a process and a lease for each trial."""

import re
import signal
import subprocess
import sys

import optuna
import pytest

from gpusession import GpuSessionError, NoGpuError
from testbed.lab import ROOT, eventually
from testbed.standin import GiB

START = """
import optuna
from gpusession.integrations.optuna import optimize
study = optuna.create_study()
states = lambda: [trial.state.name for trial in study.trials]
"""


@pytest.fixture
def lab(build):
    return build(1)


@pytest.fixture
def job(lab):
    job = lab.process()
    job(START)
    return job


@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"])
def test_one_at_a_time_it_gives_what_optuna_itself_gives(lab, job, storage):
    ours, theirs = job(f"""
        def objective(trial):
            x = trial.suggest_float("x", -5, 5) + trial.suggest_int("n", 0, 3)
            assert isinstance(trial, optuna.Trial) and "x" in trial.params
            trial.set_user_attr("kind", trial.suggest_categorical("kind", ["a", None]))
            trial.set_user_attr("before", len(trial.study.get_trials(states=[COMPLETE])))
            if trial.number == 2:
                raise KeyError("caught")
            for step in range(3):
                trial.report(x * x - step, step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return "no number" if trial.number == 1 else x * x

        def search(run, storage):
            sampler = optuna.samplers.TPESampler(seed=1, n_startup_trials=3)
            pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
            study, seen = optuna.create_study(sampler=sampler, pruner=pruner, storage=storage), []
            run(study, objective, 9, catch=KeyError, callbacks=[lambda _, t: seen.append(t.number)])
            return seen, [
                (t.state.name, t.params, t.value, t.intermediate_values, t.user_attrs)
                for t in study.trials
            ]

        COMPLETE = optuna.trial.TrialState.COMPLETE
        plain = lambda study, *arguments, **options: study.optimize(*arguments, **options)
        search(optimize, {storage and storage.format(lab.folder)!r}), search(plain, None)
    """)
    assert ours == theirs
    assert {trial[0] for trial in ours[1]} == {"COMPLETE", "PRUNED", "FAIL"}
    assert not re.search("preload is not used|GpuSessionWarning", job.said)


def test_as_many_run_at_once_as_fit_and_a_crash_fails_alone(lab, job):
    job.start(f"""
        def objective(trial):
            cuda.context(); cuda.alloc(current().memory - 500 * MiB)
            while not os.path.exists({str(lab.folder / "gate")!r}):
                time.sleep(0.02)
            trial.number == 1 and os.kill(os.getpid(), 9)
            return os.getpid(), study.study_name == trial.study.study_name
        study = optuna.create_study(directions=["minimize"] * 2)
        optimize(study, objective, n_trials=7, mem=0.25)
        states(), len({{t.values[0] for t in study.trials if t.values}})
    """)
    eventually(lambda: len(lab.leases()) == 4 and lab.status()["queue"])
    assert {lease["label"] for lease in lab.leases()} == {"objective"}
    (lab.folder / "gate").touch()
    assert job.result() == (["COMPLETE", "FAIL", *["COMPLETE"] * 5], 6)
    assert ("was killed by SIGKILL" in job.said, lab.machine.refusals) == (True, 0)


def test_an_uncaught_error_is_raised_and_no_more_trials_start(job):
    job("""
        def objective(trial):
            # The next trial has its lease before the error has reached the study.
            while trial.number > 1 and trial.study.get_trials()[1].state.name != "FAIL":
                time.sleep(0.02)
            return 1 / (trial.number - 1)
    """)
    with pytest.raises(ZeroDivisionError):
        job("optimize(study, objective, n_trials=50)")
    assert job("states()")[:2] == ["COMPLETE", "FAIL"]
    assert job("len(states()) < 4 and 'RUNNING' not in states()")


@pytest.mark.parametrize(
    ("call", "trials"),
    [
        ("lambda t: t.number == 2 and t.study.stop() or 0", 3),
        ("lambda t: t.number == 2 and study.stop() or 0", 3),
        ("lambda t: 0, callbacks=[lambda study, t: t.number == 1 and study.stop()]", 2),
        ("lambda t, end=time.time() + 13: time.sleep(end - time.time()) or 0, timeout='12s'", 1),
        ("lambda t: 0, n_trials=0", 0),
    ],
)
def test_it_stops_when_it_is_told_to(job, call, trials):
    assert job(f"optimize(study, {call}); states()") == ["COMPLETE"] * trials


def test_a_grid_is_searched_to_its_end(job):
    assert job("""
        study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2, 3]}))
        optimize(study, lambda trial: trial.suggest_int("x", 1, 3))
        sorted(trial.value for trial in study.trials)
    """) == [1, 2, 3]


def test_a_request_that_cannot_fit_makes_no_trial(job):
    with pytest.raises(NoGpuError):
        job("optimize(study, lambda trial: 0, mem='99GiB')")
    assert job("states()") == []


def test_ctrl_c_leaves_no_trial_running_and_no_lease(lab, job):
    job.start("""
        try:
            optimize(study, lambda _: print("begun", file=sys.stderr) or time.sleep(600), mem=0.5)
        except KeyboardInterrupt:
            pass
        states()
    """)
    eventually(lambda: job.said.count("begun") == 2)
    job.signal(signal.SIGINT)
    assert job.result() == ["FAIL"] * 2
    assert lab.leases() == lab.status()["queue"] == []
    eventually(lambda: job("threading.active_count()") == 1)  # The executor's are not joined.


ENDLESS_STUDY = """
import pathlib, sys, time, optuna
from gpusession.integrations.optuna import optimize

def objective(trial):
    pathlib.Path(sys.argv[1], f"begun-{trial.number}").touch()
    time.sleep(600)

study = optuna.create_study(study_name="endless", storage=f"sqlite:///{sys.argv[1]}/study.db")
optimize(study, objective, mem="2G", max_workers=2)
"""


def wait_for_two_trials(lab):
    eventually(lambda: len(list(lab.folder.glob("begun-*"))) == 2, within=90)


def stored_states(lab):
    storage = optuna.storages.RDBStorage(f"sqlite:///{lab.folder}/study.db")
    trials = optuna.load_study(study_name="endless", storage=storage).trials
    storage.engine.dispose()
    return [trial.state.name for trial in trials]


@pytest.mark.parametrize(
    ("number", "handler", "code"),
    [
        (signal.SIGTERM, "signal.SIG_DFL", -signal.SIGTERM),
        (signal.SIGHUP, "signal.SIG_DFL", -signal.SIGHUP),
        (signal.SIGTERM, "lambda *_: sys.exit(7)", 7),
    ],
)
def test_a_signal_fails_the_running_trials_and_still_ends_the_script(lab, number, handler, code):
    program = f"import signal, sys; signal.signal({int(number)}, {handler})" + ENDLESS_STUDY
    with subprocess.Popen([sys.executable, "-c", program, lab.folder], env=lab.env) as script:
        try:
            wait_for_two_trials(lab)
            script.send_signal(number)
            assert script.wait(60) == code
        finally:
            script.kill()
    assert stored_states(lab) == ["FAIL", "FAIL"]
    assert lab.leases() == []


def test_cancel_fails_the_running_trials(lab):
    [id] = lab.submit("--mem", "8G", "--", sys.executable, "-c", ENDLESS_STUDY, lab.folder)
    wait_for_two_trials(lab)
    lab.command("cancel", id)
    assert set(stored_states(lab)) == {"FAIL"}
    assert lab.states()[id] == "cancelled"


def test_the_handlers_of_signals_are_put_back(job):
    job("import signal; optimize(study, lambda trial: 0, 1)")
    assert job("signal.getsignal(signal.SIGTERM)") is signal.SIG_DFL


def test_auto_repeats_a_trial_with_its_own_parameters(lab, job):
    assert job("""
        from testbed.capped import need
        for size in (1, 4):
            study.enqueue_trial({"size": size})
        objective = lambda trial: (need(trial.suggest_int("size", 1, 9)), current().memory)[1]
        optimize(study, objective, 2, mem="auto")
        [(trial.params["size"], trial.value < 12 * GiB) for trial in study.trials]
    """) == [(1, False), (4, True)]
    assert [job["attempts"] > 1 for job in lab.history()] == [False, True]


def test_the_callers_frameworks_are_preloaded_and_a_trial_can_be_copied_and_saved(job):
    assert job("""
        import copy, jax, pickle
        def objective(trial):
            x = copy.deepcopy({"trial": trial})["trial"].suggest_float("x", 1, 2)
            assert "jax" in sys.modules
            return pickle.loads(pickle.dumps(trial)).suggest_float("x", 1, 2)
        optimize(study, objective, 1)
        study.best_value == study.best_params["x"]
    """)


def test_the_scripts_settings_go_to_the_trial_and_no_array_comes_back(job):
    assert job("""
        import jax
        jax.config.update("jax_enable_x64", True)
        optimize(study, lambda trial: trial.set_user_attr("x", [jax.numpy.ones(2)]) or 0, 1)
        [array] = study.best_trial.user_attrs["x"]
        type(array).__module__, str(array.dtype), list(jax._src.xla_bridge._backends)
    """) == ("numpy", "float64", [])


def test_functions_of_the_script_can_be_choices_and_keep_their_source(lab):
    (script := lab.folder / "search.py").write_text(
        START
        + """
import inspect
def relu(x): return max(x, 0)
def objective(trial):
    assert trial.suggest_categorical("activation", [relu]) is relu
    return "max(x, 0)" in inspect.getsource(relu)
optimize(study, objective, 2)
print(states(), study.best_value, study.best_params["activation"] is relu)
"""
    )
    assert lab.run(script).stdout == "['COMPLETE', 'COMPLETE'] 1.0 True\n"


def test_a_study_in_which_every_trial_crashes_ends(job):
    with pytest.raises(GpuSessionError, match="20 trials in a row have crashed"):
        job("optimize(study, lambda trial: os._exit(1))")
    with pytest.raises(GpuSessionError, match="give max_workers"):
        job("optimize(study, print, n_jobs=4)")


def test_a_bare_trial_in_an_executor_warns(job):
    job("gpusession.Executor().submit(len, [{'deep': study.ask()}]).result()")
    assert "copy of an Optuna Trial" in job.said


def test_the_example(lab):
    done = lab.run(ROOT / "examples/optuna_search.py", GPUSESSION_SIMULATE="2x24GiB")
    assert (done.returncode, "best rate" in done.stdout) == (0, True)
    assert {(job["state"], job["memory"]) for job in lab.history()} == {("done", 6 * GiB)}


def test_the_history_has_the_number_of_each_trial(lab, job):
    job("study.optimize(lambda trial: 0, 3); optimize(study, lambda trial: 1, 2)")
    assert [task["arguments"] for task in lab.history()] == ["trial 3", "trial 4"]
