"""Warm restarts. An agent has Python load this before a rank's program, with no trace left in its
variables or its path. It runs in any Python, and needs nothing of Stretto's.

A rank writes a journal: each module that it imports, with its variables and sys.path at that time.
A spare process replays the journal's imports of installed libraries, and waits on its standard
input for the variables of the next rank. It then returns from here, and Python runs the program as
it always does. So none of the program's own code runs early.

If what was imported may depend on a variable that has changed, the spare starts Python afresh.
"""

from __future__ import annotations

import _thread
import contextlib
import marshal
import os
import sys

# Only the type checker needs these, and the program may have modules of the same names.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import NoReturn

    Variables = dict[str, str]
    # None stands for a variable that is unset.
    Changes = dict[str, str | None]

JOURNALS = "STRETTO_JOURNALS"
# In place of the journal to replay, for a spare that is to import nothing.
IDLE = "-"
MOST_JOURNAL_BYTES = 4 << 20
# An import may wait for something that the living rank holds.
MOST_SECONDS_TO_END_AN_IMPORT = 60

# These differ from one process of a rank to the next, and these as well after a resize. No library
# reads them but through os.environ.
OF_A_PROCESS = {"TORCHELASTIC_RESTART_COUNT", "STRETTO_TICKET", "STRETTO_SHELVES"}
OF_A_RENDEZVOUS = {"MASTER_ADDR", "MASTER_PORT"}
OF_A_LAYOUT = {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"}
# Gloo and NCCL read these when they make a process group, which a spare never does.
OF_A_LAYOUT |= {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


def changes(old: Variables, new: Variables) -> Changes:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def changed(variables: Variables, by: Changes) -> Variables:
    return {name: value for name, value in {**variables, **by}.items() if value is not None}


def raw_variables() -> dict[bytes, bytes]:
    """Reading them in this way is quick, and counts as no use."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def current_variables() -> Variables:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in raw_variables().items()}


def set_variables(variables: Variables) -> None:
    for name, value in changes(current_variables(), variables).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def without_hook(variables: Variables) -> Variables:
    _, has_more, path = variables["PYTHONPATH"].partition(":")
    return changed(variables, {JOURNALS: None, "PYTHONPATH": path if has_more else None})


class Journal:
    """A finder that finds nothing, and notes what it is asked for."""

    def __init__(self, file: str) -> None:
        self._file, self._process, self._bytes = file, os.getpid(), 0
        self._raw: dict[bytes, bytes] = {}
        self._path: list[str] = []
        self.variables = current_variables()
        self.asked: set[str] = set()
        os.truncate(file, 0)

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        # Libraries also look for modules that they never import.
        importer = sys._getframe(1).f_back
        if importer is None or importer.f_code.co_name != "_find_and_load_unlocked":
            return
        if name in self.asked or os.getpid() != self._process or self._bytes > MOST_JOURNAL_BYTES:
            return
        self.asked.add(name)
        news: Changes = {}
        path = None
        # A program may have replaced os.environ, or put anything into sys.path.
        with contextlib.suppress(Exception):
            if raw_variables() != self._raw:
                self._raw, before = dict(raw_variables()), self.variables
                self.variables = current_variables()
                news = changes(before, self.variables)
            if sys.path != self._path:
                self._path = list(sys.path)
                path = [str(each) for each in sys.path]
            # It keeps no descriptor, which the program might close and then get again.
            file = os.open(self._file, os.O_WRONLY | os.O_APPEND)
            try:
                self._bytes += os.write(file, marshal.dumps((str(name), news, path)))
            finally:
                os.close(file)


class Libraries:
    """Tells the standard library and installed packages from the program's own code."""

    def __init__(self) -> None:
        words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        main = words[-1].removeprefix("-m").partition(".")[0] if sys.argv[0] == "-m" else ""
        self._known = {main: False, "__main__": False, "stretto": True, "_stretto": True}
        self._own_folders = {os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))}

    def has(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package not in self._known:
            self._known[package] = self._is_library(package)
        return self._known[package]

    def _is_library(self, package: str) -> bool:
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(package)
        if spec is None:
            return package in sys.builtin_module_names
        place = next(iter(spec.submodule_search_locations or []), spec.origin or "")
        folder = os.path.dirname(os.path.abspath(place))
        if folder in self._own_folders or not os.path.isdir(folder):
            return False
        if package in sys.stdlib_module_names:
            return folder.startswith(os.path.dirname(os.__file__))
        infos = [f"{folder}/{each}" for each in os.listdir(folder) if each.endswith(".dist-info")]
        return bool(infos) and not any(self._is_own(each, package) for each in infos)

    @staticmethod
    def _is_own(info: str, package: str) -> bool:
        """From a folder, a file or a repository, and not an index, so it may be the user's own."""

        def text(name: str) -> bytes:
            with contextlib.suppress(OSError), open(f"{info}/{name}", "rb") as file:
                return b"\n" + file.read()
            return b""

        if not text("direct_url.json") or b"conda" in text("INSTALLER"):
            return False
        return any(f"\n{package}{end}".encode() in text("RECORD") for end in "/.")


class Spare:
    def __init__(self, launched_with: Variables, journal: Journal) -> None:
        import select

        self._launched_with, self._journal = launched_with, journal
        self._select = select.select
        self._first, self._path = current_variables(), list(sys.path)
        # What the imports have done to the variables, and which they have read.
        self._effects: Changes = {}
        self._read: set[str] = set()
        self._follows_programs_variables = False
        # The modules that the living rank has looked for, and those that this file needs.
        self._recorded = {*journal.asked, "importlib", "importlib.machinery", "warnings"}
        self._replaying = _thread.allocate_lock()

    def wait(self, to_replay: str) -> None:
        """Returns as the next rank."""
        self._set_oom_score("1000")  # If memory runs out, this process goes first.
        try:
            if to_replay != IDLE:
                self._replay(to_replay)
        except BaseException:
            self._forget_imports()
        with open(0, "rb", closefd=False) as file:
            entries = [os.fsdecode(each).partition("=") for each in file.read().split(b"\0")[:-1]]
        if not entries:
            os._exit(0)
        with open(f"/proc/{os.getppid()}/oom_score_adj") as agents:
            self._set_oom_score(agents.read())
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), 0)
        self._become({name: value for name, _, value in entries})

    def _has_input(self, seconds: float) -> bool:
        return bool(self._select([0], [], [], seconds)[0])

    @staticmethod
    def _set_oom_score(score: str) -> None:
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write(score)

    def _forget_imports(self) -> NoReturn:
        own = self._launched_with[JOURNALS].partition(",")[0]
        os.execve(sys.executable, sys.orig_argv, {**self._launched_with, JOURNALS: f"{own},{IDLE}"})

    def _become(self, launched_with: Variables) -> None:
        news = changes(self._first, without_hook(launched_with))
        # Python may have set a locale as it started.
        news = {x: news[x] for x in news if launched_with.get(x) != self._launched_with.get(x)}
        harmless = OF_A_PROCESS | OF_A_RENDEZVOUS
        # The program may have derived its own variables from its rank.
        if not self._follows_programs_variables:
            harmless |= OF_A_LAYOUT
        # The program may have put its own module, or None, in the place of one.
        if news.keys() - (harmless - self._read) or self._journal.asked - self._recorded:
            os.execve(sys.executable, sys.orig_argv, launched_with)
        set_variables(changed(self._first, {**news, **self._effects}))
        self._journal.variables = changed(self._journal.variables, news)
        sys.path[:] = self._path

    def _entries(self, file: str) -> Iterator[tuple[str, Changes, list[str] | None]]:
        """Those of a journal that is still growing, until the next rank's variables come."""
        with open(file, "rb", buffering=0) as journal:
            while True:
                start = journal.tell()
                try:
                    entry = marshal.load(journal)
                except EOFError:
                    journal.seek(start)
                    entry = None
                if entry:
                    self._recorded.add(entry[0])
                if not self._has_input(0 if entry else 0.2):
                    yield from [entry] if entry else []
                elif not entry:
                    return

    def _replay(self, file: str) -> None:
        libraries, recorded, path = Libraries(), self._first, self._path
        with self._replaying, self._noting_reads():
            _thread.start_new_thread(self._end_a_stuck_import, ())
            for name, news, new_path in self._entries(file):
                recorded, path = changed(recorded, news), new_path or path
                if name in sys.modules or name in self._journal.asked:
                    continue
                sys.path[:] = path
                if libraries.has(name):
                    self._import(name, recorded)
                    self._path += [each for each in sys.path if each not in [*path, *self._path]]

    def _import(self, name: str, variables: Variables) -> None:
        set_variables(variables)
        self._follows_programs_variables |= variables != changed(self._first, self._effects)
        with contextlib.suppress(ImportError):
            __import__(name)
        self._effects.update(changes(variables, current_variables()))
        # The living rank needs the GPU's memory.
        if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
            raise InterruptedError
        # The program's own logging.basicConfig() would then do nothing.
        if getattr(getattr(sys.modules.get("logging"), "root", None), "handlers", None):
            raise InterruptedError

    def _end_a_stuck_import(self) -> None:
        while not self._has_input(1):
            pass
        if not self._replaying.acquire(timeout=MOST_SECONDS_TO_END_AN_IMPORT):
            self._forget_imports()

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        spare, plain = self, type(os.environ)
        # A copy of them all, as for a subprocess, reads each in its turn, and is no use of any.
        in_turn: list[str] = []

        class Watched(plain):  # type: ignore[valid-type, misc]
            def __iter__(self) -> Iterator[str]:
                names = list(super().__iter__())
                in_turn[:] = reversed(names)
                return iter(names)

            def __getitem__(self, name: str) -> str:
                if not in_turn or in_turn.pop() != name:
                    in_turn.clear()
                    spare._read.add(name)
                    # It may be about to join the living ranks' process group.
                    if name in OF_A_RENDEZVOUS:
                        spare._forget_imports()
                return super().__getitem__(name)  # type: ignore[no-any-return]

        os.environ.__class__ = Watched
        try:
            yield
        finally:
            os.environ.__class__ = plain


def main() -> None:
    launched_with = current_variables()
    own, _, to_replay = launched_with.get(JOURNALS, "").partition(",")
    hook, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path.remove(hook)
    sys.path_importer_cache.pop(hook, None)
    if launched_with.get("PYTHONPATH", "").partition(":")[0] == hook:
        set_variables(without_hook(launched_with))
    try:
        __import__(__name__)  # The user's own.
    except ImportError:
        pass
    finally:
        sys.modules.setdefault(__name__, this)
        # A process that the rank has started may have inherited the variables.
        if sys.version_info >= (3, 10) and own.startswith(f"/proc/{os.getppid()}/"):
            sys.meta_path.insert(0, journal := Journal(own))
            if to_replay:
                Spare(launched_with, journal).wait(to_replay)


# Python goes on after an exception here, and a spare must not run the program before its time.
is_spare = "," in os.environ.get(JOURNALS, "")
try:
    main()
except BaseException:
    if is_spare:
        os._exit(1)
    raise
