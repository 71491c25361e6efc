"""A progress bar over the named stages of a long job."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


def make_bar(job: str, total: int, visible: bool) -> tqdm:
    return tqdm(total=total, disable=not visible, bar_format=job + " {n}/{total} |{bar:20}| {desc} [{elapsed}]")


@contextmanager
def stages(job: str, total: int, visible: bool) -> Iterator[Callable[[str], None]]:
    """Call the result with a name as each stage begins."""
    finished = itertools.count()
    with make_bar(job, total, visible) as bar:

        def begin(name: str) -> None:
            bar.n = next(finished)
            bar.set_description_str(name)

        yield begin
        begin("done")
