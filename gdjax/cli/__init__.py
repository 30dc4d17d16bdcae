"""The `gdjax` command. Nothing heavy is imported until the arguments are known to be good."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from gdjax.cli.arguments import UsageError, parse
from gdjax.display import printable
from gdjax.errors import DataError, DivergenceError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A failure is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options = parse(arguments)
            status = _imported(options.pop("handler"))(**options)
            print(end="", flush=True)
            return status or 0
    except UsageError as error:
        return _fail(error, 2)
    except BrokenPipeError:
        return _fail("the output was closed before it was complete", 141)
    except ConnectionError as error:  # an orderly exit would wait for the host that is gone
        os._exit(_fail(error, 1))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
    except MemoryError as error:
        return _fail(f"out of memory. {error}", 1)
    except (DataError, DivergenceError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        pass
    gc.collect()  # closes the abandoned pass, whose progress bar has hidden the cursor
    return _interrupted()


def _imported(handler: str) -> Any:
    module, function = handler.split(".")
    usual = signal.signal(signal.SIGINT, _interrupted)  # or a loading extension hides it
    gc.disable()  # searching JAX's many lasting objects for garbage would slow start and exit
    try:
        return getattr(import_module(f"gdjax.cli.{module}"), function)
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, usual)


def _interrupted(*details: Any) -> NoReturn:
    """End at once: an orderly exit can crash while JAX's threads are still compiling."""
    os._exit(_fail("interrupted", 130))


def _fail(reason: object, status: int) -> int:
    try:
        print(end="", flush=True)
    except OSError:  # or Python would try again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    _tell("error", reason)
    return status


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _tell("warning", message)


def _tell(kind: str, message: object) -> None:
    print(f"gdjax: {kind}:", printable(" ".join(str(message).splitlines())), file=sys.stderr)
