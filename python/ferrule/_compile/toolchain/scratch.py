"""Runs a compiler in a temporary folder, and leaves neither files nor processes behind."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ferrule._compile import processes
from ferrule.errors import CompileError, UnavailableError, _os_errors

_FIX = "make room there, or point TMPDIR at a folder that can be written"
_ENOUGH_BYTES = 4 << 20  # for all the files of a large kernel's compile


def build(command: Sequence[str], source: str, entry: str) -> bytes:
    """Gives `source` to `command` on its standard input, and returns the file that `-o` names.

    Raises `UnavailableError` where the system is at fault, and otherwise `CompileError`.
    """
    # Another thread may fork during the compile. The child would hold a pipe's end open, so the
    # compiler reads and writes files; and the child would delete a TemporaryDirectory at its exit,
    # so the folder is removed by hand.
    with _os_errors("make a temporary folder for the C compiler", _FIX):
        folder = Path(tempfile.mkdtemp(prefix="ferrule-"))
    code, log, output = (folder / name for name in ("kernel.c", "log", "kernel.so"))
    try:
        with _os_errors(f"write a kernel's source in {folder.parent}", _FIX):
            code.write_bytes(source.encode())
            log.touch()
        with _os_errors(f"run the C compiler {command[0]}"):
            status = _run([*command, "-o", str(output)], code, log)
        if status == 0 and output.exists():
            return output.read_bytes()
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        failure = f"{command[0]} could not compile {entry} ({ending})"
        text = log.read_text("utf-8", errors="replace")
        # If the disk is full, the compiler could not write that to its log. So test for room.
        try:
            (folder / "probe").write_bytes(bytes(_ENOUGH_BYTES))
        except OSError as error:
            raise UnavailableError(
                f"{failure}, and {folder.parent} is short of room ({error.strerror}); "
                f"{_FIX}\n{text}"
            ) from None
        raise CompileError(f"{failure}:\n{text}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run(command: Sequence[str], code: Path, log: Path) -> int:
    # The compiler gets its own process group, so a terminal's Ctrl-C reaches only Python, whose
    # signal handler decides whether the compile goes on. TMPDIR puts the compiler's temporary
    # files in our folder, so they are removed with the folder.
    environment = os.environ | {"TMPDIR": str(code.parent)}
    with code.open("rb") as stdin, log.open("wb") as out:
        process = subprocess.Popen(
            command, stdin=stdin, stdout=out, stderr=out, env=environment, process_group=0
        )
        try:
            processes.running.add(process.pid)
            # Popen.wait would delay a KeyboardInterrupt by a quarter of a second.
            with suppress(ChildProcessError):  # the user's program ignores SIGCHLD
                process.returncode = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        except BaseException:
            processes.kill(process.pid)
            raise
        finally:
            processes.running.discard(process.pid)
            process.wait()
    return process.returncode
