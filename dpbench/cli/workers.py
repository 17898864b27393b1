"""Ends the worker processes of a sweep when the process that launched them ends, however it ends."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

LAUNCHER_PID_VARIABLE = "DPBENCH_LAUNCHER_PID"
POLL_INTERVAL_S = 0.1


@contextmanager
def stop_workers_on_exit() -> Iterator[None]:
    """In the launching process. SIGTERM raises `SystemExit`, on which joblib kills its workers."""
    os.environ[LAUNCHER_PID_VARIABLE] = str(os.getpid())
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@cache  # one thread for a worker that runs several jobs
def exit_with_launcher() -> None:
    """In a worker on the launcher's host. This covers SIGKILL, which the launcher cannot handle."""
    launcher_pid = int(os.environ[LAUNCHER_PID_VARIABLE])
    if launcher_pid != os.getpid():
        threading.Thread(target=_exit_after_process, args=(launcher_pid,), daemon=True).start()


def _exit_after_process(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_INTERVAL_S)
    os._exit(1)
