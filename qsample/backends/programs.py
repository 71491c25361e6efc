"""What the back ends that run a program have in common, on the CPU and on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qsample.backends import Setup, pages
from qsample.bundle import Bundle, Manifest
from qsample.bundle.layout import Layout
from qsample.bundle.program import PROGRAM
from qsample.errors import ParameterError, QsampleError
from qsample.options import NATIVE
from qsample.processing import Processing
from qsample.signature import POSITIONS, Port, Role, sampler_signature

MEBIBYTE = 1 << 20


def layouts(manifest: Manifest, processing: Processing) -> tuple[Layout, Layout]:
    """Of the state that has a row for each slot, and of that together with the caches."""
    state = processing.added_to(manifest.graph_details[NATIVE].signature, manifest.vocab_size).state
    rows = [port for port in state if port.role != Role.CACHE]
    caches = [replace(port, ring=port.window and pages.KEPT_BEHIND) for port in state if port.role == Role.CACHE]
    return Layout(rows), Layout([*rows, *caches])


def sampled_ports(manifest: Manifest) -> tuple[Port, ...]:
    signature = sampler_signature(manifest.vocab_size, speculative=True)
    return signature.fixed({POSITIONS: manifest.options.decode_length}).outputs


def cache_bytes(setup: Setup, free: int) -> int:
    """The most that the pages may take."""
    asked = setup.cache.kv_cache_memory
    return int(free * setup.memory_share if asked is None else asked * MEBIBYTE)


def check_room(pool: pages.Pool) -> None:
    if not pool.longest:
        least = -(-sum(group.page_bytes for group in pool.groups) // MEBIBYTE)
        raise ParameterError(f"the cache needs at least {least} MiB. {pages.MORE_MEMORY}", field="kv_cache_memory")


@contextmanager
def fitting(bundle: Bundle) -> Iterator[None]:
    """While a program is opened, blame the bundle for whatever does not add up."""
    try:
        yield
    except QsampleError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise bundle.damaged(f"{PROGRAM} does not fit its model: {error!r:.80}") from error
