"""The commands `hal tune` and `hal records`."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from hal.base.errors import DeviceNotFoundError, RecordsError
from hal.base.settings import read_settings
from hal.records import files
from hal.records.record import Hardware, Record
from hal.runtime import discovery
from hal.tuning import programs
from hal.tuning.session import Session

_STEPS = 1000  # of the progress bar
_INTERRUPTED = 130  # the exit status

_device_option = click.option("--device", metavar="D", help="Only this device's records, such as cuda:1.")


@contextlib.contextmanager
def _as_messages() -> Iterator[None]:
    try:
        yield
    except (DeviceNotFoundError, RecordsError, programs.NoProgramError) as error:
        raise click.ClickException(str(error)) from None


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--device", metavar="D", help="The default device, such as cpu_llvm or cuda:1.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=480,
    show_default=True,
    help="The time budget of the search.",
)
@click.option(
    "--fresh",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Start from no records, and keep the results in this file instead of your own.",
)
@click.argument("program", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@_as_messages()
def tune(
    device: str | None, seconds: float, fresh: Path | None, program: str | None, arguments: tuple[str, ...]
) -> None:
    """Search for faster code for the standard shapes, or for all that PROGRAM runs.

    PROGRAM is a script or module:function. It runs once, with the ARGUMENTS after it.
    """
    chosen = discovery.device(device)
    if device:
        os.environ["HAL_DEVICE"] = chosen.name
    watched = programs.named(program, arguments) if program else programs.standard(chosen)
    if math.isnan(seconds):
        raise click.BadParameter("nan is not a number", param_hint="--seconds")
    session = Session(seconds, fresh and fresh.absolute())
    click.echo(f"Running {program or 'the standard shapes'} once", err=True)
    session.watch(watched)
    try:
        with click.progressbar(length=_STEPS, label="Tuning", file=sys.stderr) as bar:
            session.search(lambda share: bar.update(int(share * _STEPS) - bar.pos))
    except KeyboardInterrupt:
        click.echo("Interrupted. What was found is kept; timing it once more.", err=True)
        click.echo(session.report())
        raise SystemExit(_INTERRUPTED) from None
    click.echo(session.report())


@click.group()
def records() -> None:
    """List, export, merge and clear your tuning records."""


def _of(device: str | None, found: list[Record]) -> list[Record]:
    hardware = device and Hardware.of(discovery.device(device))
    return [record for record in found if not hardware or record.device == hardware]


@records.command("list")
@_device_option
@click.option("--shipped", is_flag=True, help="Those that come with the plugins of the usable devices.")
@_as_messages()
def list_records(device: str | None, shipped: bool) -> None:
    """Print the records, by device."""
    paths = [x.shipped_records for x in discovery.devices()] if shipped else [read_settings().tuning_file]
    for path in filter(None, dict.fromkeys(paths)):
        found = _of(device, files.read(path))
        click.echo(f"{path}: {len(found)} record(s)")
        for hardware in sorted({record.device for record in found}):
            click.echo(f"  {hardware}")
            for record in (record for record in found if record.device == hardware):
                key = " | ".join(vars(record.key).values())
                values = " ".join(f"{name}={x}" for name, x in record.values.items()) or "the defaults"
                click.echo(f"    {record.choice} [{key}]: {values}, speedup {record.speedup:.2f}")


@records.command()
@_device_option
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@_as_messages()
def export(device: str | None, file: Path | None) -> None:
    """Add your records to FILE, or print them as JSON."""
    found = _of(device, files.read(read_settings().tuning_file))
    if file is None:
        click.echo(files.as_text(found), nl=False)
        return
    files.add(file, found)
    click.echo(f"Exported {len(found)} record(s) to {file}")


@records.command()
@click.argument(
    "sources",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(True, dir_okay=False, path_type=Path),
)
@_as_messages()
def merge(sources: tuple[Path, ...]) -> None:
    """Add the records of some files to yours. A later record replaces one for the same device and work."""
    found, path = [record for source in sources for record in files.read(source)], read_settings().tuning_file
    files.add(path, found)
    click.echo(f"Merged {len(found)} record(s) into {path}")


@records.command()
@_device_option
@click.confirmation_option(prompt="Delete these tuning records?")
@_as_messages()
def clear(device: str | None) -> None:
    """Delete your records. The shipped ones stay."""
    path, dropped = read_settings().tuning_file, list[Record]()

    def others(found: list[Record]) -> list[Record]:
        dropped.extend(_of(device, found))
        return [record for record in found if record not in dropped]

    files.update(path, others)
    click.echo(f"Deleted {len(dropped)} record(s) from {path}")
