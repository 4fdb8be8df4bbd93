"""Rank-aware logging on top of the standard library.

One handler, the router, sees each record first. It writes the record to this rank's file and decides whether the
console shows it. Records still propagate, so other files and test tools get them too; only other *console* handlers
are told to skip what the router has dealt with. That holds whenever and however the root logger is configured.
"""

import errno
import io
import json
import logging
import socket
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from lightning_coll.errors import ConfigError
from lightning_coll.process.env_values import conceal
from lightning_coll.process.packages import source_name
from lightning_coll.process.rank import get_global_rank

PACKAGE = "lightning_coll"
FILE_ONLY = {"file_only": True}
"""Pass as ``extra=`` to keep a record off the console."""


class Entry(NamedTuple):
    """A record with its rank and host, in plain values: the record itself keeps its arguments and frames alive."""

    time: str
    level: str
    rank: int
    host: str
    logger: str
    message: str
    traceback: str | None

    @classmethod
    def of(cls, record: logging.LogRecord) -> "Entry":
        error = record.exc_info[1] if record.exc_info else None
        stacks = ["".join(traceback.format_exception(error)).rstrip() if error else None, record.stack_info]
        try:
            rank = get_global_rank()
        except ConfigError:  # a malformed variable is reported where it matters, perhaps by this very record
            rank = 0
        return cls(
            time=datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            level=record.levelname,
            rank=rank,
            host=socket.gethostname(),
            logger=record.name,
            message=conceal(record.getMessage()),
            traceback=conceal("\n".join(filter(None, stacks))) or None,
        )

    @property
    def body(self) -> str:
        return f"{self.message}\n{self.traceback}" if self.traceback else self.message

    def for_console(self, tagged: bool) -> str:
        """Rank 0's ordinary lines are bare; anything else says where it comes from."""
        if self.level == "INFO":
            return f"[rank {self.rank} {self.host}] {self.body}" if tagged else self.body
        return f"[rank {self.rank} {self.host}] {self.level}: {self.body}"

    def for_file(self) -> str:
        return f"{self.time} [rank {self.rank} {self.host}] {self.level} {self.logger}: {self.body}"

    def as_json(self) -> str:
        return json.dumps({key: value for key, value in self._asdict().items() if value is not None})


class Router(logging.Handler):
    """Sends each record to the console and to this rank's file, once."""

    def __init__(self) -> None:
        super().__init__()
        self.speakers: Collection[int] | None = (0,)
        """Ranks whose records below WARNING reach the console. ``None`` means all."""
        self.as_json = False
        self.progress_bar: str | None = None
        """``"tqdm"`` or ``"rich"`` while rank 0 may be drawing one."""
        self.backlog: deque[Entry] = deque(maxlen=1000)
        """What was logged before the run folder was known."""
        self._least: int | None = None  # the lowest level that is kept, while capturing
        self._file: BinaryIO | None = None
        self._has_lost_lines = False
        self._adopted: set[logging.Logger] = set()
        self._defaulted: set[logging.Logger] = set()  # those whose level is not the application's choice

    def adopt(self, logger: logging.Logger) -> None:
        """See ``logger``'s records before its other handlers do, from INFO up unless it has been given a level."""
        self._adopted.add(logger)
        if self in logger.handlers:
            return
        logger.handlers = [self, *logger.handlers]
        chosen = any(each.level for each in _chain(logger) if each.parent is not None)
        if not chosen and (self._least is not None or logger.getEffectiveLevel() > logging.INFO):
            logger.setLevel(self._least or logging.INFO)
            self._defaulted.add(logger)

    def _move_defaults(self, old: int, new: int) -> None:
        self._defaulted = {logger for logger in self._defaulted if logger.level == old}
        for logger in self._defaulted:
            logger.setLevel(new)

    @contextmanager
    def capturing(self, level: int, speakers: Collection[int] | None, as_json: bool) -> Iterator[None]:
        """Take over the console for every logger of the process, and for Python's warnings."""
        root = logging.getLogger()
        named = list(root.manager.loggerDict.values())
        loggers = [root, *(each for each in named if isinstance(each, logging.Logger))]
        with ExitStack() as undo:
            for owner, name, value in (
                (self, "speakers", speakers),
                (self, "as_json", as_json),
                (self, "_least", level),
                (warnings, "showwarning", _log_warning),  # logging.captureWarnings cannot say if it was on before
                (logging, "basicConfig", partial(self._unseen_by, logging.basicConfig)),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            self._move_defaults(logging.INFO, level)
            undo.callback(self._move_defaults, level, logging.INFO)
            if level < root.level:
                undo.callback(root.setLevel, root.level)
                root.setLevel(level)
            for logger in loggers:
                if self not in logger.handlers and (logger is root or any(map(_is_console, logger.handlers))):
                    logger.handlers = [self, *logger.handlers]
                    undo.callback(logger.removeHandler, self)
            yield

    def _unseen_by(self, basic_config: Callable[..., None], **options: Any) -> None:
        """``basicConfig`` does nothing if the root logger has a handler."""
        root = logging.getLogger()
        root.removeHandler(self)
        try:
            basic_config(**options)
        finally:
            root.handlers = [self, *root.handlers]

    @contextmanager
    def writing_to(self, path: Path) -> Iterator[BinaryIO]:
        """Append the backlog, and every record from now on, to ``path``."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:  # the process may be ended without any clean-up
            self._file = file
            try:
                while self.backlog:
                    self._store(self.backlog.popleft())
                yield file
            finally:
                self.acquire()  # another thread may be in the middle of a record
                self._file = None
                self.release()

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "left_to_console"):  # the router sits on several loggers of one chain
            return
        record.left_to_console = False
        try:
            handlers = [handler for logger in _chain(logging.getLogger(record.name)) for handler in logger.handlers]
            consoles = [handler for handler in handlers if _is_console(handler)]
            # A library may give its own logger a console in the middle of a run, and that one comes first.
            earlier = takewhile(lambda handler: handler is not self, handlers)
            shown = any(handler in consoles and handler.level <= record.levelno for handler in earlier)
            for handler in consoles:
                handler.addFilter(_is_left_to_console)
            if not self._keeps(record, consoles):
                return
            entry = Entry.of(record)
            speaks = self.speakers is None or entry.rank in self.speakers or record.levelno >= logging.WARNING
            if "${oc.env:" in entry.message:
                record.msg, record.args = entry.message, None  # concealed for the handlers that follow, too
            self._store(entry)
            if speaks and not shown and not getattr(record, "file_only", False):
                # Rank 0 needs no tag, so a console that the application has set up keeps its own format.
                if consoles and entry.rank == 0 and self._least is None:
                    record.left_to_console = True
                else:
                    self._show(entry)
        except Exception:
            self.handleError(record)

    def _keeps(self, record: logging.LogRecord, consoles: list[logging.Handler]) -> bool:
        if self._least is None or record.levelno >= self._least:
            return True
        # A debug line that the console would show without us was asked for by name, as with TORCH_LOGS.
        ours = not self._adopted.isdisjoint(_chain(logging.getLogger(record.name)))
        return self._least <= logging.INFO and (ours or any(each.level <= record.levelno for each in consoles))

    def _store(self, entry: Entry) -> None:
        if self._file is None:
            self.backlog.append(entry)
            return
        line = (entry.as_json() if self.as_json else entry.for_file()) + "\n"
        try:
            self._file.write(line.encode(errors="backslashreplace"))
        except OSError as error:
            self.report_loss(error)

    def report_loss(self, error: OSError) -> None:
        """Warn that a log could not be written, unless this process has done so before."""
        if not self._has_lost_lines:
            self._has_lost_lines = True
            get_logger().warning("A log cannot be written: %s. The run goes on, and loses what does not fit.", error)

    def _show(self, entry: Entry) -> None:
        stream = sys.stderr  # looked up each time: rich swaps it, to print above its bar
        if stream is None:
            return
        tagged = entry.rank != 0 or self.speakers is None or any(self.speakers)
        text = (entry.as_json() if self.as_json else entry.for_console(tagged)) + "\n"
        tqdm = sys.modules.get("tqdm")
        with tqdm.tqdm.external_write_mode(stream, nolock=True) if tqdm else nullcontext():
            stream.write(self._clear_of_bar(text, stream) if entry.rank else text)
            stream.flush()

    def _clear_of_bar(self, text: str, stream: TextIO) -> str:
        """Another process draws the bar. It is wiped here, and its next refresh draws it again below the text."""
        if self.progress_bar is None:
            return text
        if not stream.isatty():
            return f"\n{text}" if self.progress_bar == "tqdm" else text
        # During validation rich erases the line above the cursor too.
        return f"\r\x1b[J{text}" + ("\n" if self.progress_bar == "rich" else "")


router = Router()


def get_logger(name: str = PACKAGE) -> logging.Logger:
    """Return the standard logger ``name``, made rank-aware. It works before, during and after any launch.

    The console shows rank 0 from INFO up, and other ranks from WARNING up, tagged with their rank and host.
    """
    logger = logging.getLogger(source_name(name) if name.startswith(f"{PACKAGE}.") else name)
    router.adopt(logging.getLogger(PACKAGE) if logger.name.partition(".")[0] == PACKAGE else logger)
    return logger


def sparing_full_disk(write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``write``, which writes a log. A full disk costs a warning."""
    try:
        return write(*args, **kwargs)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        router.report_loss(error)
        return None


def spare_stream(stream: Any) -> ExitStack:
    """Make writes to ``stream`` spare a full disk, until the result is closed."""
    undo = ExitStack()
    if isinstance(stream, io.TextIOWrapper):
        for name in {"write", "flush"} - vars(stream).keys():
            vars(stream)[name] = partial(sparing_full_disk, getattr(stream, name))
            undo.callback(vars(stream).pop, name, None)
    return undo


def _chain(logger: logging.Logger) -> Iterator[logging.Logger]:
    yield logger
    if logger.propagate and logger.parent is not None:
        yield from _chain(logger.parent)


def _is_console(handler: logging.Handler) -> bool:
    if isinstance(handler, logging.FileHandler):
        return False
    stream = getattr(handler, "stream", None)  # torch 2.14's has one without being a StreamHandler
    if stream is None:
        return any(kind.__name__ == "RichHandler" for kind in type(handler).__mro__)
    return stream in (sys.stdout, sys.stderr) or getattr(stream, "name", None) in ("<stdout>", "<stderr>")


def _is_left_to_console(record: logging.LogRecord) -> bool:
    return getattr(record, "left_to_console", True)


def _log_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
    logging.getLogger("py.warnings").warning(warnings.formatwarning(message, category, filename, lineno).rstrip())
