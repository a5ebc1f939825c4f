import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("line", "completion"),
    [
        ("paddle-run le", "lenet"),
        ("paddle-backward mlp --no", "--no-grad"),
        ("paddle-gradcheck op pre", "prelu"),
    ],
)
def test_the_shell_completes_networks_flags_and_operators(line, completion):
    program = line.split()[0]
    request = {
        f"_{program.upper().replace('-', '_')}_COMPLETE": "bash_complete",
        "COMP_WORDS": line,
        "COMP_CWORD": str(line.count(" ")),
    }
    out = subprocess.check_output(
        Path(sys.executable).with_name(program), env=os.environ | request, text=True
    )
    assert out.split() == [f"plain,{completion}"]
