from importlib.metadata import version

import pytest


@pytest.mark.parametrize("program", ["paddle-run", "paddle-backward", "paddle-gradcheck"])
def test_each_command_gives_the_installed_version(cli, program):
    outcome = cli(f"{program} --version")
    assert outcome.status == 0
    assert outcome.out == f"{program} (paddle-netop) {version('paddle-netop')}\n"
    assert cli(f"{program} --help").out.count("--version") == 1
