"""The clock for timing one thread's work, which other programs' load does not advance."""

import sys
import time

# Windows counts CPU time in steps of 16 ms.
thread_clock = time.perf_counter if sys.platform == "win32" else time.thread_time
