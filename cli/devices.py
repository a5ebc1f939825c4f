"""--list-devices"""

from dataclasses import asdict

import click

from ..kernels.devices import list_devices
from .terminal import Terminal, table, text


def _show(context: click.Context, _param: click.Parameter, wanted: bool) -> None:
    if not wanted or context.resilient_parsing:
        return
    terminal: Terminal = context.obj
    listings = list_devices()
    if terminal.wants_json:
        terminal.json({"devices": [asdict(listing) for listing in listings]})
    else:
        grid = table(["device", "usable", "details"])
        for listing in listings:
            grid.add_row(listing.device, "yes" if listing.usable else "no", text(listing.detail))
        terminal.show(grid)
    context.exit()


# Not eager, so that --json is read first wherever it stands. Options that were typed still come
# before the NET that was not.
list_devices_option = click.option(
    "--list-devices",
    is_flag=True,
    expose_value=False,
    callback=_show,
    help="Show which devices can be used, and why the others cannot.",
)
