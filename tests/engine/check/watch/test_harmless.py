"""A watched script gives what it gives alone, bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.frameworks
FOLDER = ROOT / "tests" / "scripts" / "unharmed"
# One process for a framework's scripts, as importing it takes longer than they do.
DRIVER = """\
import runpy, sys
sys.path.insert(0, sys.argv[1])
for name in sys.argv[2:]:
    print("script", name, flush=True)
    runpy.run_path(f"{sys.argv[1]}/{name}.py", run_name="__main__")
print("script end")
"""
SCRIPTS = {
    "torch": ["python_surroundings", *sorted(path.stem for path in FOLDER.glob("torch_*.py"))],
    "jax": ["jax_sharded", "jax_scalars_and_keys"],
}


def printed(*command, folder):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
    assert "script end" in done.stdout, done.stderr
    return dict(part.split("\n", 1) for part in done.stdout.split("script ")[1:] if "\n" in part)


@pytest.mark.parametrize("framework", SCRIPTS)
def test_scripts_print_the_same_alone_and_watched(framework, tmp_path):
    pytest.importorskip(framework)
    (tmp_path / "driver.py").write_text(DRIVER, encoding="utf-8")
    names, program = SCRIPTS[framework], Path(sys.executable).with_name("paddle-gradcheck")
    alone = printed(sys.executable, "driver.py", FOLDER, *names, folder=tmp_path)
    watched = printed(program, "script", "driver.py", FOLDER, *names, folder=tmp_path)
    assert all(alone[name] for name in names)
    assert {name: watched[name] for name in names} == {name: alone[name] for name in names}
    assert "checked" in watched["end"] and "FAIL" not in watched["end"]


@pytest.mark.parametrize("name", ["torch_fsdp", "jax_sharded", "jax_scalars_and_keys"])
def test_and_their_functions_pass(name):
    pytest.importorskip(name.partition("_")[0])
    command = Path(sys.executable).with_name("paddle-gradcheck"), "script", "--json", f"{name}.py"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=FOLDER, env=environment, text=True, capture_output=True)
    assert json.loads(done.stdout)["verdict"] == "pass", done.stdout
