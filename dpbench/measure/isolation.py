"""Runs a function in a fresh process, which is stopped before it can exhaust the machine's memory."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from dpbench.errors import OUT_OF_MEMORY_MESSAGES, UsageError, first_line
from dpbench.machine import GIB, safe_memory_bytes

POLL_S = 0.02
PARTING_S = 1  # for a finished process to release its semaphores, of which Python would warn
# The processes fork from a server that has imported these and done nothing else, so each starts at once.
PRELOADED = ["dpbench.jobs.workload", "transformers.modeling_utils"]
# Fresh pages are slow. With these, torch asks for huge ones and glibc keeps freed blocks for the next tensor.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(GIB)}
# Micro-batches rarely repeat a shape, and oneDNN's default caches of 1024 kernels fragment the heap by gigabytes.
ALLOCATOR |= {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128"}
# The graphs of all shapes share one pool of GPU memory, in which fixed segments would pile up.
GPU_ALLOCATOR = "expandable_segments:True"
# torch reads only the first of these that is set, so a default in one would replace the user's value in a later one.
GPU_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class OutOfMemory(Exception):
    pass


class Crashed(Exception):
    def __init__(self, cause: str, trace: str = "") -> None:
        super().__init__(cause, trace)
        self.cause, self.trace = cause, trace

    def __str__(self) -> str:
        return self.cause


def isolated(function: str, *args: Any, limit_bytes: int | None = None, needs_torch: bool = True) -> Any:
    """Calls `function`, named as "module:name" so that the caller need not import torch."""
    limit = min(limit_bytes or sys.maxsize, safe_memory_bytes())
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # in joblib's worker; a child would not know it
        multiprocessing.set_start_method("spawn", force=True)
    context: Any = multiprocessing.get_context("forkserver" if needs_torch else "spawn")
    context.set_forkserver_preload(PRELOADED)
    set_allocator_defaults()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        while not receiver.poll(POLL_S):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(process.pid).memory_info().rss > limit:
                    raise OutOfMemory(f"it needs more than the limit of {limit / GIB:.1f} GiB")
        result = receiver.recv()
        process.join(PARTING_S)
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGKILL:
            raise OutOfMemory("the system killed it, as it does when memory runs out") from None
        raise Crashed(f"its process ended with code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, Exception):
        raise result
    return result


def set_allocator_defaults() -> None:
    """Sets the allocators' environment variables for child processes, unless the user has set them."""
    for name, value in ALLOCATOR.items():
        os.environ.setdefault(name, value)
    if not any(name in os.environ for name in GPU_ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = GPU_ALLOCATOR


def _serve(sender: Connection, function: str, args: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    if "SUBMITIT_FOLDER" in os.environ:  # the parent requeues the job; exiting here would be recorded as a crash
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError):  # should memory run out all the same, Linux picks this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, name = function.split(":")
    try:
        result = getattr(import_module(module), name)(*args)
    except UsageError as error:
        result = UsageError(str(error))
    except OutOfMemory as error:
        result = error
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        exhausted = any(message in cause for message in ("MemoryError", *OUT_OF_MEMORY_MESSAGES))
        result = OutOfMemory(cause) if exhausted else Crashed(cause, _without_folders(traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(result)


def _without_folders(trace: str) -> str:
    """Records get shared, and where things are installed is nobody's business."""
    for folder in sorted(filter(None, [*sys.path, str(Path(__file__).parents[2])]), key=len, reverse=True):
        trace = trace.replace(f'File "{folder}{os.sep}', 'File "')
    return trace


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
