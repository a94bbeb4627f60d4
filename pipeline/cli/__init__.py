"""The `lookonce` command. Each subcommand imports its work only when it runs."""

import gc
import io
import signal
import sys

from pipeline.core.errors import LookonceError


def main(*command: str) -> None:
    """Run the command line, after `command` if one is given."""
    from pipeline.cli.app import app
    from pipeline.cli.terminal import complain

    # `ray job stop` and schedulers send this. Unwind as for Ctrl-C, and let go of OUTPUT.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # cron's locale may not have every letter
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app([*command, *sys.argv[1:]], prog_name="lookonce")
    except LookonceError as error:
        complain(str(error))
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # or Python spends half a second on garbage as it exits
