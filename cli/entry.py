"""Runs a command, and turns each way that it can end into an exit status."""

import contextlib
import sys
import traceback
from collections.abc import Sequence

import click

from ..kernels.errors import InputError, UserCodeError, printable
from .signals import handle_signals, signal_of
from .streams import failure_of, guard_streams
from .terminal import Terminal

SUCCESS, CHECK_FAILED, BAD_INPUT, INCONCLUSIVE = 0, 1, 2, 3
_SIGNALLED = 128  # plus the signal's number, as in a shell
_MAX_PROBLEMS = 20


class Command(click.Command):
    """Its callback gets the `Terminal` through `click.pass_obj`, and may return a status."""

    def invoke(self, ctx: click.Context) -> object:
        with contextlib.redirect_stdout(sys.stderr):  # a plugin's prints must not mix with results
            return super().invoke(ctx)


def _show_version(context: click.Context, _param: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from importlib.metadata import version  # slow to import

        click.echo(f"{context.info_name} (paddle-netop) {version('paddle-netop')}")
        context.exit()


_VERSION = click.Option(
    ["--version"],
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)


def execute(command: click.Command, argv: Sequence[str] | None) -> int:
    """Without `argv` the process is ours, and so are its signals and streams."""
    if argv is None:
        handle_signals()
        guard_streams()
    if _VERSION not in command.params:
        command.params.append(_VERSION)
    terminal = Terminal()
    status = _status_of(command, argv, terminal)
    if failure := failure_of(sys.stdout):
        terminal.error(f"stdout: cannot be written: {failure.strerror}")
        return BAD_INPUT
    return status


def _status_of(command: click.Command, argv: Sequence[str] | None, terminal: Terminal) -> int:
    """click's own handling would exit with 1, which here means that a gradient is wrong."""
    try:
        status = command.main(
            argv,
            command.name,
            standalone_mode=False,
            obj=terminal,
            help_option_names=["-h", "--help"],
        )
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt) as error:
        terminal.note("interrupted")
        cause = error.__cause__ if isinstance(error, click.Abort) else error
        return _SIGNALLED + signal_of(cause)
    except InputError as error:
        return _refuse(terminal, error.problems)
    except UserCodeError as error:
        for line in error.user_traceback().splitlines():
            print(printable(line), file=sys.stderr)
        return _refuse(terminal, [str(error)])
    except MemoryError as error:
        return _refuse(terminal, [f"out of memory; try a smaller batch. {error}".strip()])
    except OSError as error:
        return _refuse(terminal, [str(error)])
    except Exception as error:
        traceback.print_exc()
        return _refuse(terminal, [f"this is a bug in paddle-netop: {error!r}"])
    return int(status or SUCCESS)


def _refuse(terminal: Terminal, problems: Sequence[str]) -> int:
    for problem in problems[:_MAX_PROBLEMS]:
        terminal.error(problem)
    if len(problems) > _MAX_PROBLEMS:
        terminal.error(f"and {len(problems) - _MAX_PROBLEMS} more")
    if terminal.wants_json:
        terminal.json({"errors": problems})
    return BAD_INPUT
