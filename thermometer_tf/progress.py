"""Progress bars, and times in words."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

HOUR = 3600


@contextlib.contextmanager
def progress_bar(
    total: int | None, unit: str, *, initial: int = 0, show: bool = True
) -> Iterator[tqdm]:
    """Shows the time remaining, below any log lines. In a log file it updates twice a minute."""
    logger = logging.getLogger(__package__)
    pause = 0.2 if sys.stderr.isatty() else 30
    with (
        logging_redirect_tqdm([logger] if logger.handlers else []),
        tqdm(
            total=total,
            initial=initial,
            unit=unit,
            disable=not show,
            mininterval=pause,
            maxinterval=60,
        ) as bar,
    ):
        yield bar


def duration(seconds: float) -> str:
    hours = seconds / HOUR
    return f"{hours / 24:.0f} days" if hours > 48 else f"{hours:.1f} hours"
