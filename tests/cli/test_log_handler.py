"""The handler that prints the library's log records."""

import io
import logging
from contextlib import redirect_stderr


def test_records_are_printed_once_and_escaped_on_current_stderr(run_cli):
    for _ in range(2):
        assert run_cli("--help")[0] == 0
    logger = logging.getLogger("streamguard.example")
    with redirect_stderr(io.StringIO()) as stderr:
        logger.debug("hidden")
        logger.info("Fetching %s", "[bold]a\x1b[2J")
        logger.warning("degraded")
    assert stderr.getvalue() == "Fetching [bold]a\\x1b[2J\ndegraded\n"
