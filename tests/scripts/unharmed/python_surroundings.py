import os
import signal
import subprocess
import sys

reading, writing = os.pipe()
os.close(reading)
try:
    os.write(writing, b"metrics")
except BrokenPipeError:
    handlers = map(signal.getsignal, [signal.SIGPIPE, signal.SIGTERM])
    print(*handlers, sys.stdout is sys.__stdout__, sys.unraisablehook is sys.__unraisablehook__)
print(subprocess.check_output([sys.executable, "-c", "import sys; print(sys.path)"]))
