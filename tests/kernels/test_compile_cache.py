"""Whatever is on disk, a kernel gives its result."""

import errno

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from paddle_netop.kernels.cpu import cache
from paddle_netop.kernels.cpu.jit import compiled
from paddle_netop.kernels.cpu.vector import objects


def halve(x):
    return x / 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def is_loaded(x=3.0):
    """Calls the kernel as a new process would, and says whether it came from disk."""
    kernel = compiled(halve)
    np.testing.assert_array_equal(kernel(x), np.multiply(x, 0.5))
    return bool(kernel.stats.cache_hits)


def flipped(content):
    at = content.find(b"\x7fELF") + 200 if b"\x7fELF" in content else len(content) // 2
    return content[:at] + bytes(byte ^ 0xFF for byte in content[at : at + 64]) + content[at + 64 :]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda b: b[: len(b) // 2], lambda b: bytes(len(b)), flipped]
)
def test_a_damaged_file_is_replaced(folder, pattern, damage):
    assert [is_loaded(), is_loaded()] == [False, True]
    (path,) = folder.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
@pytest.mark.parametrize("step", ["_save_index", "_save_data"])
def test_a_failed_write_does_not_revive_another_signatures_code(folder, monkeypatch, step, code):
    def refuse(*_):
        raise OSError(code, "refused")

    is_loaded(3)
    next(folder.rglob("*.nbi")).unlink()  # so the next entry is given the same file
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, step, refuse)
        assert not is_loaded(3.5)
    assert [is_loaded(3.5), is_loaded(3.5)] == [False, True]


def test_a_change_to_any_helper_makes_the_cache_stale(folder, monkeypatch):
    assert {"rows.py", "formulas.py"} <= {path.name for path in cache._SOURCES}
    is_loaded()
    monkeypatch.setattr(cache, "_STAMP", cache._STAMP ^ 1)
    assert [is_loaded(), is_loaded()] == [False, True]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-1], flipped])
def test_vector_code_is_kept_and_checked(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(objects, "_SLOTS", 1)
    first, second = b"1" * 300, b"2" * 300
    assert objects.cached("a", lambda: first) == objects.cached("a", lambda: second) == first
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert objects.cached("a", lambda: second) == second
    assert objects.cached("another source in the same slot", lambda: first) == first
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path))  # no folder can be made there
    assert objects.cached("a", lambda: second) == second
