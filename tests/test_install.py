"""The built package, installed outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.install
UV = Path(sys.executable).with_name("uv")


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone")
    return {
        "wheel": next(folder.glob("*.whl")),
        "git": f"git+{(folder / 'clone').as_uri()}",
    }


def find_python(version):
    """An interpreter on the PATH or under pyenv that really starts."""
    candidates = [
        shutil.which(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
    ]
    for candidate in filter(None, candidates):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    return None


@pytest.mark.parametrize(
    ("installer", "source", "version"),
    [
        ("pip", "wheel", "3.11"),
        ("pip", "git", "3.12"),
        ("uv", "wheel", "3.13"),
        ("uv", "git", "3.11"),
    ],
)
def test_commands_work_from_a_folder_with_clashing_names(
    sources, installer, source, version, tmp_path
):
    python = find_python(version) or pytest.skip(f"Python {version} is not installed")
    run(python, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / "bin"
    install = (
        [UV, "pip", "install", "--python", scripts / "python"]
        if installer == "uv"
        else [scripts / "pip", "install"]
    )
    run(*install, sources[source], cwd=tmp_path)

    (tmp_path / "kernels").mkdir()
    for name in "engine.py", "cli.py", "kernels/__init__.py":
        (tmp_path / name).write_text("raise SystemExit('a stranger was imported')")
    for command, expected in {
        "paddle-run text_context --backward --kernels fast": "context_projection_grad",
        "paddle-backward --dump": "mul_grad",
        "paddle-gradcheck op prelu": "pass",
    }.items():
        program, *words = command.split()
        assert expected in run(scripts / program, *words, cwd=tmp_path)

    script = "import paddle_netop.engine as engine; print(engine.__path__[0])"
    package = Path(run(scripts / "python", "-c", script, cwd=tmp_path).strip()).parent
    assert len(list(package.glob("*/py.typed"))) == 4
    for pattern in "networks/*.json", "kernels/cuda/*":
        shipped, present = (
            {p.name for p in root.glob(pattern) if p.is_file()} for root in (package, ROOT)
        )
        assert shipped == present
