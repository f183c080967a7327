"""An Optuna study in which each trial has a quarter of a GPU. To try it without one:

GPUSESSION_SIMULATE=2x24GiB python examples/optuna_search.py
"""

import optuna
from sweep import array_module, fit_spiral

from gpusession.integrations.optuna import optimize


def objective(trial):
    rate = trial.suggest_float("rate", 0.001, 1, log=True)
    return fit_spiral(array_module(), rate, seconds=0.5)


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize")
    optimize(study, objective, n_trials=12, mem=0.25)
    print(f"best rate: {study.best_params['rate']:.3g}, with accuracy {study.best_value:.0%}")
