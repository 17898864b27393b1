"""The command line. `dpbench` and `python -m dpbench` both start at `main`."""

import sys
from importlib.metadata import version

from dpbench.cli import commands
from dpbench.errors import UsageError


def main() -> None:
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in commands.COMMANDS:
            commands.COMMANDS[arguments[0]](arguments[1:])
        elif {"-h", "--help"} & set(arguments):
            print(commands.HELP)
        elif commands.names_an_experiment(arguments):
            commands.reproduce([each for each in arguments if each not in ("-m", "--multirun")])
        elif arguments == ["--version"]:
            print("dpbench", version("dpbench"))
        else:
            from dpbench.cli.runner import run  # late, so that the small commands start without Hydra

            sys.exit(run(arguments))
    except UsageError as error:
        print("dpbench:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("dpbench: interrupted", file=sys.stderr)
        sys.exit(130)
