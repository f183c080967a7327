"""Configs made of dataclasses, enums and named tuples, which are printed, copied and saved."""

from __future__ import annotations

import abc
import copy
import dataclasses
import enum
import json
import pickle
import typing
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from pathlib import Path

Shape = namedtuple("Shape", "rows columns")
SMALL = Shape(2, 3)


class Optimizer(str, enum.Enum):
    SGD = "sgd"
    ADAM = "adam"


class Split(enum.Enum):
    TRAIN = ("train", 0.8)
    TEST = ("test", 0.2)

    def __init__(self, folder, share):
        self.folder, self.share = folder, share


class Augment(enum.Flag):
    FLIP = enum.auto()
    CROP = enum.auto()


@dataclass(frozen=True, slots=True)
class Model:
    shape: Shape = SMALL
    dropout: float = 0.0


@dataclass
class Config:
    rate: float = 1.0
    optimizer: Optimizer = Optimizer.ADAM
    augment: Augment = Augment.FLIP | Augment.CROP
    model: Model = field(default_factory=Model)
    tags: list[str] = field(default_factory=lambda: ["first"])
    version: typing.ClassVar[int] = 2

    def __post_init__(self):
        if self.rate <= 0:
            raise ValueError("The rate must be positive.")


class Schedule(abc.ABC):
    @abc.abstractmethod
    def at(self, step): ...


class Halving(Schedule):
    def at(self, step):
        return 0.5**step


DEFAULTS = Config()
MOMENTUM = defaultdict(lambda: 0.0, {Optimizer.ADAM: 0.9})


def train(rate):
    config = dataclasses.replace(copy.deepcopy(DEFAULTS), rate=rate)
    print(config, [part.name for part in dataclasses.fields(config)])
    print(typing.get_type_hints(Config))
    print({split.folder: split.share for split in Split}, Augment.CROP in config.augment)
    Path("config.json").write_text(json.dumps(dataclasses.asdict(config), default=str))
    Path("config.pickle").write_bytes(pickle.dumps(config))
    print(pickle.loads(Path("config.pickle").read_bytes()) == config)
    match config:
        case Config(optimizer=Optimizer.ADAM, model=Model(Shape(rows, _))):
            return rows * Halving().at(2) * MOMENTUM[Optimizer("adam")] * config.rate


if __name__ == "__main__":
    print("result", train(0.1))
