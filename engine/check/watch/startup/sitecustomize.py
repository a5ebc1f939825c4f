"""Python runs this as a watched script's child process starts, to note if it runs a backward.

It loads nothing of the package but two files. NumPy would fix its threads before the child could
choose them, and the child's Python may not have the package at all.
"""

import os
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def _watch_backwards(folder: str) -> ExitStack:
    from runpy import run_path

    check = Path(__file__).parents[2]
    patching = run_path(str(check / "patching.py"))
    versions = run_path(str(check / "frameworks" / "versions.py"))

    def noted(backward, /, *args, **kwargs):  # type: ignore[no-untyped-def]
        with suppress(OSError):  # the watch may have ended
            Path(folder, str(os.getpid())).touch()
        return backward(*args, **kwargs)

    def hooks(package: object) -> ExitStack:
        stack = ExitStack()
        with suppress(AttributeError):
            for owner, name in versions["backward_entries"](package):
                stack.enter_context(patching["patched"](owner, name, noted))
        return stack

    stack = ExitStack()
    for package in versions["SUPPORTED"]:
        stack.enter_context(patching["once_imported"](package, hooks))
    return stack


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 11) and (_folder := os.environ.get("PADDLE_GRADCHECK_CHILDREN")):
        vars(sys)["_paddle_gradcheck_hooks"] = _watch_backwards(_folder)  # for the process's life

    # The environment's own file of this name must run too.
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    _this = sys.modules.pop(__name__)
    sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else _this
