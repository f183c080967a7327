"""Data that is prepared in pools of processes, by functions and classes of the script."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from joblib import Parallel, delayed

OFFSET = 3


@dataclass
class Example:
    length: int


def encode(text):
    return Example(len(text) + OFFSET)


def train(rate):
    texts = ["a", "few", "words"]
    print(multiprocessing.get_start_method())
    with multiprocessing.Pool(1) as pool:
        examples = pool.map(encode, texts)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        examples += executor.map(encode, texts)
    examples += Parallel(n_jobs=2)(delayed(encode)(text) for text in texts)
    print(examples)
    return rate * sum(example.length for example in examples)


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    print("result", train(0.1))
