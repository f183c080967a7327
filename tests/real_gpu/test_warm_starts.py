"""A forked worker can start CUDA, and is capped."""

import pytest

from testbed.standin import GiB

TASKS = {
    "torch": "torch.rand(1, device='cuda').item(), lambda: torch.empty(2**30, device='cuda')",
    "cupy": "float(cupy.random.rand()), lambda: cupy.empty(2**30, 'f4')",
}


@pytest.mark.parametrize("framework", TASKS)
def test_each_task_has_its_cap_and_its_own_random_numbers(lab, framework):
    job = lab.process()
    outcomes = job(f"""
        def task(_):
            import {framework}
            number, take_four_gibibytes = {TASKS[framework]}
            try:
                take_four_gibibytes()
            except Exception as error:
                return number, type(error).__name__, current().memory
        list(gpusession.Executor("4GiB", preload={framework!r}).map(task, range(3)))
    """)
    assert {outcome[1:] for outcome in outcomes} == {("OutOfMemoryError", 4 * GiB)}
    assert len({outcome[0] for outcome in outcomes}) == 3
    assert "preload" not in job.said


@pytest.mark.parametrize("array", ["torch.ones(2, device='cuda')", "cupy.ones(2)"])
def test_an_array_that_a_trial_stores_does_not_start_cuda_in_the_caller(lab, array):
    assert lab.process()(f"""
        import optuna, {array.partition(".")[0]}
        from gpusession.integrations.optuna import optimize
        def objective(trial):
            trial.set_user_attr("array", array := {array})
            trial.report(array[0], 0)
            return array.sum()
        optimize(study := optuna.create_study(), objective, 2, timeout=60)
        stored = [(trial.value, trial.user_attrs["array"].tolist()) for trial in study.trials]
        stored, gpusession._caps.driver.started()
    """) == ([(2, [1, 1])] * 2, False)
