"""Prints the library's log records as messages on standard error."""

import logging

from streamguard.cli.display import print_message


class _MessageHandler(logging.Handler):
    """Unlike a `StreamHandler`, it escapes control characters, follows `sys.stderr` and prints above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


_HANDLER = _MessageHandler()


def install_log_handler() -> None:
    """Print the records of the "streamguard" logger from level INFO. Repeated calls have no further effect."""
    logger = logging.getLogger("streamguard")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)  # A handler that is already attached is not added again.
