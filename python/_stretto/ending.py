"""What a rank does as its process ends."""

import atexit
import dis
import functools
import inspect
import multiprocessing.util
import os
import pickle
import sys
import traceback
from collections.abc import Callable

from .torch_internals import spawn_error_file

Leave = Callable[[bytes | None, BaseException | None], None]


def at_exit(leave: Leave) -> None:
    """Calls `leave` once as this process ends, and never in a child that it forks.

    If an exception ends the process, `leave` gets its last line, and itself where that is known.
    """
    process, error_file = os.getpid(), spawn_error_file()

    @functools.cache
    def end() -> None:
        if os.getpid() != process:
            return
        cause: BaseException | None = getattr(sys, "last_value", None)
        text = None
        if cause is not None:
            text = "".join(traceback.format_exception_only(cause)).strip()
        elif error_file is not None and error_file.exists():
            # mp.spawn shows only that of the rank that exits first, which may be another.
            raised = str(pickle.loads(error_file.read_bytes()))
            print(raised, end="", file=sys.stderr, flush=True)
            text = raised.strip().splitlines()[-1]
        leave(None if text is None else text.encode(errors="replace"), cause)

    atexit.register(end)
    if is_child():
        # Before Python 3.13, a forked child runs only these as it exits.
        multiprocessing.util.Finalize(None, end, exitpriority=0)


def watch_main() -> Callable[[], bool]:
    """The result says whether the script has run to its end. No exit handler learns the status that
    `sys.exit` was given, but the outermost frame shows the instruction at which it stopped."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    of_child = [each for each in frames if each.f_code is multiprocessing.Process.run.__code__]
    main = of_child[0] if of_child else frames[-1]
    return lambda: dis.opname[main.f_code.co_code[main.f_lasti]].startswith("RETURN_")


def after_exit_handlers(call: Callable[[], None]) -> None:
    """Calls it once every handler of `atexit` has run, while threads can still take the GIL."""

    class Argument:
        def __del__(self) -> None:
            call()

    # Python lets go of the handlers' arguments only after the last handler.
    atexit.register(id, Argument())


def is_child() -> bool:
    """Whether `multiprocessing` has started this process."""
    return multiprocessing.parent_process() is not None
