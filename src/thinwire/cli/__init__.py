"""The `thinwire` command. Each subcommand imports its heavy libraries only when it runs."""

import sys

import typer

from thinwire.cli.demo import demo
from thinwire.cli.emulate import emulate
from thinwire.cli.hosts import probe, relay
from thinwire.cli.plan import plan
from thinwire.cli.report import report
from thinwire.cli.train import train
from thinwire.errors import ThinwireError

app = typer.Typer(
    help="Train one PyTorch model on many devices over slow links.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, train, probe, plan, report, relay):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(emulate)


def main() -> None:
    """Run the command, and turn our own errors into one line."""
    try:
        app(prog_name="thinwire")
    except ThinwireError as error:
        sys.exit(f"thinwire: {error}")
