"""Nothing is lost, and nothing that a user wrote is interpreted."""

import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import document, op, write_json

from paddle_netop.engine.io.files import replacing

RUN = Path(sys.executable).with_name("paddle-run")
NAMES = ["[red]x", 'a"b', "file", "allow_pickle", "../x", "\x1b[2J\n\a", ":smile:", "a\\N", "<b>|"]


def process(*words, limit=None, **options):
    limited = limit and (lambda: resource.setrlimit(limit[0], (limit[1], limit[1])))
    return subprocess.run(
        words, capture_output=True, text=True, preexec_fn=limited, timeout=120, **options
    )


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(cli, name):
    entry = op("tanh", ["in"], [name]) | {"name": name}
    write_json("net.json", document({"in": [2]}, [entry]))
    shown = repr(name)[1:-1] if not name.isprintable() else name
    for line in "paddle-run --backward --profile --save out.npz", "paddle-backward":
        out = cli(line, "net.json").out
        assert shown in out
        assert out.replace("\n", "").isprintable()
    assert set(np.load("out.npz")) == {name, "in@GRAD"}
    assert cli("paddle-run net.json --feed out.npz").status == 0

    cli("paddle-backward net.json -o step.json")
    assert name in cli("paddle-run step.json --json").json["outputs"]
    for form in "dot", "mermaid":
        labels = re.findall(r'"([^"]*)"', cli("paddle-backward net.json --format", form).out)
        decoded = [re.sub(r"&?#(\d+);", lambda m: chr(int(m[1])), label) for label in labels]
        assert (shown.replace("\\", "\\\\") if form == "dot" else shown) in decoded
    assert {path.name for path in Path().iterdir()} == {"net.json", "out.npz", "step.json"}


@pytest.mark.parametrize("name", ["a\0b", "\ud800"])
def test_a_name_that_an_archive_would_change_is_refused(cli, name):
    write_json("net.json", document({"x": [2]}, [op("tanh", ["x"], [name])]))
    outcome = cli("paddle-run net.json --save out.npz")
    assert outcome.status == 2
    assert "cannot hold the name" in outcome.err


def test_a_full_disk_leaves_the_old_file(tmp_path):
    (tmp_path / "out.npz").write_text("earlier")
    words = RUN, "mlp", "--backward", "--save", "out.npz"
    result = process(*words, limit=(resource.RLIMIT_FSIZE, 50_000), cwd=tmp_path)
    assert result.returncode == 2
    assert "out.npz: cannot be written" in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("out.npz", "earlier")
    ]


def test_an_interrupt_or_a_kill_while_writing_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.npz"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    script = (
        "import os, pathlib; from paddle_netop.engine.io.files import replacing\n"
        "with replacing(pathlib.Path('out.npz')) as file:\n"
        "    file.write(b'half'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert process(sys.executable, "-c", script, cwd=tmp_path).returncode == -signal.SIGKILL
    assert path.read_text() == "earlier"


def test_ctrl_c_exits_with_130(tmp_path):
    (tmp_path / "stop.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    script = "import signal, sys; from paddle_netop.cli.run import main;"
    script += "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main())"
    result = process(sys.executable, "-c", script, "mlp", "--plugin", tmp_path / "stop.py")
    assert result.returncode == 130
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([RUN, "mlp"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize("rows", [30_000, 2**62])
def test_a_net_that_cannot_fit_is_refused_before_allocating(tmp_path, rows):
    path = write_json(
        tmp_path / "net.json", document({"x": [rows, 2], "w": [2, 30_000]}, [op("mul", "x w", "y")])
    )
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = process(RUN, path, limit=(resource.RLIMIT_AS, 2 << 30), env=environment)
    assert result.returncode == 2
    assert f"cpu has 2.0 GiB; its largest tensors are 'y' [{rows}, 30000]" in result.stderr


def test_fast_kernels_run_with_nowhere_to_cache_them():
    # Root writes to read-only folders, so numba's own test of a folder is made to fail.
    script = (
        "import sys, tempfile, numba\n"
        "def refuse(*args, **kwargs): raise PermissionError('read-only')\n"
        "tempfile.TemporaryFile = refuse\n"
        "from paddle_netop.cli.run import main\n"
        "status = main(['shared_weight', '--kernels', 'fast'])\n"
        "from paddle_netop.kernels.cpu.reduction import _sum\n"
        "assert _sum.signatures and _sum.stats.cache_path is None\n"
        "sys.exit(status)"
    )
    result = process(sys.executable, "-c", script)
    assert (result.returncode, result.stderr) == (0, "")
