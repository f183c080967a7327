"""The configuration of `logging`.

A handler for a standard stream or a plain file is made again in the task. Any other stays in the
script's process, where it gets the task's records.
"""

import functools
import logging
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..._caps import console
from ..._caps.import_hook import ImportHook
from ..sending.files import append_from_now_on, standard_name
from ..sending.picklers import TaskPickler
from ..sending.refusal import UnsendableError
from .log_records import RecordSender


class CopiedHandler(NamedTuple):
    #: The name of a stream in `sys`, or else the path of a file and its encoding.
    stream: str | None
    file: tuple[str, str | None] | None
    pickled_attributes: bytes


class StayingHandler(NamedTuple):
    number: int
    level: int


class Logger(NamedTuple):
    name: str
    level: int
    propagate: bool
    disabled: bool
    #: An installed library adds its own handlers and filters as it is imported. So of those of its
    #: loggers, only the handlers of files are carried.
    is_of_library: bool
    handlers: list[CopiedHandler | StayingHandler]
    pickled_filters: bytes | None


class Logging(NamedTuple):
    loggers: list[Logger]
    disabled_up_to: int
    level_names: dict[int, str]
    captures_warnings: bool


def of_caller(staying: list[logging.Handler]) -> Logging:
    """Adds the handlers that cannot be made again to *staying*."""
    everything = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return Logging(
        [_describe(each, staying) for each in everything if _is_configured(each)],  # type: ignore[arg-type]
        logging.root.manager.disable,
        dict(vars(logging)["_levelToName"]),
        vars(logging)["_warnings_showwarning"] is not None,
    )


def _is_configured(logger: object) -> bool:
    if not isinstance(logger, logging.Logger):  # It only holds the place of a parent.
        return False
    is_silenced = logger.disabled or not logger.propagate
    return (
        bool(logger is logging.root or logger.level or logger.handlers or logger.filters)
        or is_silenced
    )


def _describe(logger: logging.Logger, staying: list[logging.Handler]) -> Logger:
    file = getattr(sys.modules.get(_package_of(logger.name)), "__file__", None)
    is_of_library = isinstance(file, str) and _is_installed(file)
    handlers = [
        _copy(handler) or _leave(handler, staying)
        for handler in logger.handlers
        if isinstance(handler, logging.FileHandler) or not is_of_library
    ]
    filters = None
    if logger.filters and not is_of_library:
        try:
            filters = TaskPickler.dumps(logger.filters, "its filters")
        except UnsendableError as error:
            _say_once(f"tasks log without the filters of {logger.name!r}. {error.problem}")
    switches = logger.level, logger.propagate, logger.disabled
    return Logger(logger.name, *switches, is_of_library, handlers, filters)


_say_once = functools.cache(console.say)


def _package_of(logger_name: str) -> str:
    package = logger_name.partition(".")[0]
    return "" if package == "__main__" else package


@functools.cache
def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _copy(handler: Any) -> CopiedHandler | None:
    stream = file = None
    if type(handler) is logging.StreamHandler:
        stream = standard_name(handler.stream)
    elif type(handler) is logging.FileHandler and handler.stream and not handler.stream.closed:
        append_from_now_on(handler.stream)
        file = handler.baseFilename, handler.encoding
    if stream or file:
        names = "name", "level", "formatter", "filters", "terminator"
        with suppress(UnsendableError):
            attributes = {name: getattr(handler, name) for name in names}
            return CopiedHandler(stream, file, TaskPickler.dumps(attributes, "a handler"))
    return None


def _leave(handler: logging.Handler, staying: list[logging.Handler]) -> StayingHandler:
    if type(handler) is logging.NullHandler:
        return _NULL_HANDLER
    staying.append(handler)
    return StayingHandler(len(staying) - 1, handler.level)


#: It would discard the records, so they need not travel.
_NULL_HANDLER = StayingHandler(-1, 0)


def adopt(wanted: Logging, log_fd: int | None) -> None:
    """*log_fd* leads to the handlers that have stayed."""
    logging.disable(wanted.disabled_up_to)
    for level, name in wanted.level_names.items():
        logging.addLevelName(level, name)
    if wanted.captures_warnings:
        logging.captureWarnings(True)
    by_package: dict[str, list[Logger]] = {}
    for logger in wanted.loggers:
        by_package.setdefault(_package_of(logger.name), []).append(logger)
    # A package may configure its loggers as it is imported, and the script's word is the last.
    later = {}
    for package, loggers in by_package.items():
        if package not in sys.modules:
            later[package] = functools.partial(_configure, loggers, log_fd)
        if package in sys.modules or not loggers[0].is_of_library:
            _configure(loggers, log_fd)
    ImportHook(later).install()


def _configure(loggers: Sequence[Logger], log_fd: int | None) -> None:
    for wanted in loggers:
        logger = logging.getLogger(wanted.name)
        if logger.level != wanted.level:
            logger.setLevel(wanted.level)
        logger.propagate, logger.disabled = wanted.propagate, wanted.disabled
        kept = [
            handler
            for handler in logger.handlers
            if wanted.is_of_library and not isinstance(handler, logging.FileHandler)
        ]
        logger.handlers = kept + [_create(handler, log_fd) for handler in wanted.handlers]
        if wanted.pickled_filters:
            logger.filters = pickle.loads(wanted.pickled_filters)


def _create(wanted: CopiedHandler | StayingHandler, log_fd: int | None) -> logging.Handler:
    if isinstance(wanted, StayingHandler):
        if wanted == _NULL_HANDLER or log_fd is None:
            return logging.NullHandler()
        return RecordSender(log_fd, wanted.number, wanted.level)
    handler: logging.Handler
    if wanted.file:
        path, encoding = wanted.file
        handler = logging.FileHandler(path, "a", encoding, delay=True)
    else:
        handler = logging.StreamHandler(getattr(sys, str(wanted.stream)))
    for name, value in pickle.loads(wanted.pickled_attributes).items():
        setattr(handler, name, value)
    return handler
