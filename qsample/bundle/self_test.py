"""`self_test.json`: a few steps of one slot, and the tokens that they must give (see docs/reference/bundles.md)."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from qsample.bundle.folder import Bundle
from qsample.errors import first_line

SELF_TEST = "self_test.json"


@dataclass(frozen=True)
class Logits:
    """A row of logits that is `rest` everywhere but at `ids`."""

    rest: float
    ids: tuple[int, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Case:
    """One step of the self-test. An input that it does not name takes its neutral value."""

    inputs: dict[str, tuple[int | float, ...]]  # the slot's row of each input
    logits: Logits | None  # given only to a bundle of the sampler alone
    token: int


@dataclass(frozen=True)
class SelfTest:
    steps: tuple[Case, ...]
    min_matches: int


def write_self_test(folder: Path, test: SelfTest) -> None:
    (folder / SELF_TEST).write_text(json.dumps(asdict(test)) + "\n", encoding="utf-8")


def read_self_test(bundle: Bundle) -> SelfTest | None:
    if SELF_TEST not in bundle.manifest.files:
        return None
    try:
        return msgspec.convert(json.loads(bundle.file(SELF_TEST).read_bytes()), SelfTest)
    except (ValueError, RecursionError) as error:
        raise bundle.damaged(f"{SELF_TEST}: {first_line(error)}") from error
