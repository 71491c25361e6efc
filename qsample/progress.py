"""Progress on standard error. Only a terminal is given a bar, because a log would keep every frame of it."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def progress_bar(visible: bool = True, **settings: Any) -> tqdm:
    """A tqdm bar with these settings, which draws nothing unless standard error is a terminal."""
    return tqdm(disable=None if visible else True, **settings)


def make_bar(job: str, total: int, visible: bool) -> tqdm:
    """A bar that counts the stages of `job` and names the current one."""
    return progress_bar(visible, total=total, bar_format=job + " {n}/{total} |{bar:20}| {desc} [{elapsed}]")


@contextmanager
def stages(job: str, total: int, visible: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with each stage's name as it begins. A log gets one line for each stage."""
    finished = itertools.count()
    with make_bar(job, total, visible) as bar:

        def begin(name: str) -> None:
            bar.n = next(finished)
            bar.set_description_str(name)
            if visible and bar.disable:
                print(f"{job} {bar.n}/{total}: {name}", file=sys.stderr)

        yield begin
        begin("done")
