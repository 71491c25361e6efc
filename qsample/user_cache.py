"""Where each entry of the user's cache lies."""

import hashlib
import os
import re
from pathlib import Path

import platformdirs


def entry(name: str, identity: object) -> Path:
    cache = Path(os.environ.get("QSAMPLE_CACHE") or platformdirs.user_cache_dir("qsample")).expanduser()
    return cache / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(name).name)}-{key_of(identity)}"


def key_of(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
