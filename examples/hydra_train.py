"""A Hydra sweep in which each job has a quarter of a GPU. To try it without one:

export GPUSESSION_SIMULATE=2x24GiB
python examples/hydra_train.py -m hydra/launcher=gpusession hydra.launcher.mem=0.25 lr=0.1,0.3,1
"""

import hydra
from hydra.core.config_store import ConfigStore
from sweep import array_module, fit_spiral

ConfigStore.instance().store(name="config", node={"lr": 0.1})


@hydra.main(version_base=None, config_name="config")
def train(config):
    accuracy = fit_spiral(array_module(), config.lr, seconds=0.5)
    print(f"lr {config.lr}: accuracy {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    train()
