"""A Hydra application with a structured config, a resolver, a target and a log for each job."""

import enum
import logging
from dataclasses import dataclass, field
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

log = logging.getLogger(__name__)
OmegaConf.register_new_resolver("twice", lambda value: 2 * value)


class Activation(enum.Enum):
    RELU = 1
    TANH = 2


class Model:
    def __init__(self, width):
        self.width = width


@dataclass
class ModelConfig:
    _target_: str = "__main__.Model"
    width: int = "${twice:${depth}}"


@dataclass
class Config:
    depth: int = 2
    activation: Activation = Activation.RELU
    model: ModelConfig = field(default_factory=ModelConfig)


ConfigStore.instance().store(name="config", node=Config)


@hydra.main(version_base=None, config_name="config")
def main(config):
    model = hydra.utils.instantiate(config.model)
    log.info("Job %s has the width %s", HydraConfig.get().job.num, model.width)
    log.debug("Nobody sees this.")
    print(OmegaConf.to_object(config), config.activation is Activation.RELU)
    print(Path.cwd().relative_to(hydra.utils.get_original_cwd()))
    Path("resolved.yaml").write_text(OmegaConf.to_yaml(config, resolve=True))


if __name__ == "__main__":
    main()
