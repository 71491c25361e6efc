"""Derive the seeds of several samples from one seed. The formulas are public, and never change."""

import hashlib
import secrets

SEED_BITS = 52  # so that a seed which qsample chooses survives a JSON parser that has only doubles


def fresh_seed() -> int:
    return secrets.randbits(SEED_BITS)


def scattered(seed: int) -> int:
    """Hash `seed` to the base of its samples' seeds, so that neighbouring seeds share no sample."""
    digest = hashlib.sha256((seed % 2**64).to_bytes(8, "little")).digest()
    return int.from_bytes(digest, "little") % 2**SEED_BITS


def sample_seed(seed: int, index: int) -> int:
    """The seed of a request's sample number `index`. Sample 0 has the request's own."""
    return scattered(seed) + index if index else seed
