"""Loggers, warning filters and NumPy's options, all set up at the top."""

import logging
import logging.handlers
import sys
import warnings

import numpy as np

NOTICE = 25
logging.addLevelName(NOTICE, "NOTICE")


class Shouting(logging.Formatter):
    def format(self, record):
        return super().format(record).upper()


class SlowStep(UserWarning):
    pass


logging.basicConfig(
    level=logging.INFO,
    format="%(asctime)s %(levelname)s %(name)s %(filename)s:%(lineno)d %(message)s",
    handlers=[logging.StreamHandler(), logging.FileHandler("train.log", mode="w")],
)
logging.getLogger("chatty.library").setLevel(logging.ERROR)
log = logging.getLogger(__name__)
log.addFilter(lambda record: "secret" not in record.getMessage())

metrics = logging.getLogger("metrics")
metrics.propagate = False
metrics.setLevel(logging.DEBUG)
metrics.addHandler(logging.handlers.RotatingFileHandler("metrics.log", maxBytes=10**6))
console = logging.StreamHandler(sys.stdout)
console.setFormatter(Shouting("%(name)s: %(message)s"))
metrics.addHandler(console)

logging.captureWarnings(True)
warnings.filterwarnings("ignore", message=".*old format.*")
warnings.simplefilter("error", SlowStep)
np.seterr(divide="raise")
np.set_printoptions(precision=2, suppress=True)


def train(rate):
    log.debug("Nobody sees this.")
    log.info("The secret is 1234.")
    log.log(NOTICE, "The rate is %s.", rate)
    logging.getLogger("chatty.library").warning("Nobody sees this either.")
    metrics.debug("weights %s", np.array([1 / 3, 1e-9]))
    warnings.warn("The data has the old format.", stacklevel=1)
    warnings.warn("The data is small.", stacklevel=1)
    try:
        warnings.warn("The step was slow.", SlowStep, stacklevel=1)
    except SlowStep as error:
        log.error("Stopped by %r", error)
    try:
        return float(np.float64(rate) / 0)
    except FloatingPointError:
        log.exception("The loss has diverged.")
    return rate


if __name__ == "__main__":
    log.info("Starting.")
    print("result", train(0.1))
    log.info("Finished.")
