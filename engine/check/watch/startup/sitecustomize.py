"""Python runs this as a watched script's child process starts, so that it is watched too.

Until the child imports a framework, it loads nothing of the package but two files: NumPy would fix
its threads before the child could choose them. A Python without the package only notes a backward.
"""

import atexit
import os
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def _watch_backwards(folder: str) -> ExitStack:
    from runpy import run_path

    followed: list[object] = []
    check = Path(__file__).parents[2]
    patching = run_path(str(check / "patching.py"))
    versions = run_path(str(check / "frameworks" / "versions.py"))

    def noted(backward, /, *args, **kwargs):  # type: ignore[no-untyped-def]
        with suppress(OSError):  # the watch may have ended
            Path(folder, f"{os.getpid()}.began").touch()
        return backward(*args, **kwargs)

    def hooks(package: object) -> ExitStack:
        stack = ExitStack()
        if followed:
            return stack
        with suppress(Exception):
            import_module("paddle_netop.engine.check.watch.session").follow(folder)
            followed.append(package)
            return stack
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
        atexit.register(_watch_backwards(_folder).close)

    # The environment's own file of this name must run too.
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    _this = sys.modules.pop(__name__)
    sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else _this
