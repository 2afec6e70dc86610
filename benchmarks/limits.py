"""Limits that end the calling process, for workers that may not finish."""

import math
import os
import resource
import signal
import sys
import threading
import time

OUT_OF_MEMORY = 99  # The exit status at the memory cap.
PATIENCE = 4  # Wall time over CPU time, beyond which a process is taken to hang.


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def cap_memory(gb: float) -> None:
    """Watch resident memory: XLA reserves far more address space than it uses."""

    def watch() -> None:
        while peak_gb() < gb:
            time.sleep(0.1)
        os._exit(OUT_OF_MEMORY)

    threading.Thread(target=watch, daemon=True).start()


def cap_time(seconds: int) -> None:
    """Die by SIGXCPU after this much more CPU time, or by SIGALRM in a hang."""
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    soft = math.ceil(time.process_time()) + seconds
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (soft, hard))
    signal.alarm(PATIENCE * seconds)
