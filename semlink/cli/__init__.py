"""The `semlink` command. Commands import torch and the extras when they run, so that help and `send` start quickly."""

import io
import sys

import click

from semlink import __version__
from semlink.cli import (
    bench,
    channel,
    decode,
    defaults,
    demo,
    encode,
    eval,
    gallery,
    health,
    send,
    serve,
    smc,
    soak,
    token,
    train,
    up,
)
from semlink.cli.output import format_error, get_exit_code
from semlink.errors import SemlinkError
from semlink.utils.optional_dependencies import explain_missing_module

semlink = click.Group(
    "semlink",
    commands=[
        bench.bench,
        channel.channel,
        decode.decode,
        defaults.defaults,
        demo.demo,
        encode.encode,
        eval.evaluate,
        gallery.gallery,
        health.health,
        send.send,
        serve.serve,
        smc.smc,
        soak.soak,
        token.token,
        train.train,
        up.up,
    ],
    help="A semantic communication link.",
    epilog="Example: semlink demo. The exit code is 0 on success, 2 for invalid input, and 1 for any other failure.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
click.version_option(__version__)(semlink)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results may contain any Unicode character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        try:
            semlink(prog_name="semlink")
        except ModuleNotFoundError as error:
            raise explain_missing_module(error) from None
    except (SemlinkError, OSError) as error:
        click.echo(f"Error: {format_error(error, _find_command(sys.argv[1:]))}", err=True)
        sys.exit(get_exit_code(error))


def _find_command(arguments: list[str]) -> click.Command:
    """Return the subcommand that `arguments` invoke. Click has closed its context when an exception reaches `main`."""
    command: click.Command = semlink
    for argument in arguments:
        if isinstance(command, click.Group):
            command = command.commands.get(argument, command)
    return command
