"""The `thinwire` command. Each subcommand imports its heavy libraries only when it runs.

It parses with the standard library, so that it works on a device that has no extras.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from thinwire.cli.demo import demo, demo_options
from thinwire.cli.emulate import emulate, emulate_options
from thinwire.cli.hosts import probe, probe_options, relay, relay_options
from thinwire.cli.plan import plan, plan_options
from thinwire.cli.report import report, report_options
from thinwire.cli.train import train, train_options
from thinwire.errors import ThinwireError

# Each command, and what declares its keywords. A docstring is the command's help.
COMMANDS = {
    demo: demo_options,
    train: train_options,
    emulate: emulate_options,
    probe: probe_options,
    plan: plan_options,
    report: report_options,
    relay: relay_options,
}


def main(words: Sequence[str] | None = None) -> None:
    """Run the command, and turn our own errors into one line."""
    parser = ArgumentParser(
        "thinwire", description="Train one PyTorch model on many devices over slow links."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command, declare in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        own = subparsers.add_parser(
            command.__name__, help=summary, description=command.__doc__, allow_abbrev=False
        )
        own.set_defaults(run=command)
        declare(own)
    keywords = vars(parser.parse_args(words))
    if "run" not in keywords:
        parser.exit(2, parser.format_help())
    try:
        keywords.pop("run")(**keywords)
    except ThinwireError as error:
        sys.exit(f"thinwire: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
