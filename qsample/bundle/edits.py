"""Notice that a manifest was edited. It holds a checksum of each of its own keys, as it does of each file."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

KEY_CHECKSUMS = "key_checksums"
GENERATION = "generation"  # the only key with a checksum that no graph depends on, so a user may edit it
_WITHOUT = ("format_version", "source", "files", KEY_CHECKSUMS)  # these change as a bundle is saved and shared


def with_key_checksums(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**content, KEY_CHECKSUMS: {key: _checksum(value) for key, value in content.items() if key not in _WITHOUT}}


def edited_keys(content: Mapping[str, Any], checksums: Mapping[str, str]) -> list[str]:
    return [key for key, expected in checksums.items() if _checksum(content.get(key)) != expected]


def _checksum(value: Any) -> str:
    """A tool that rewrites JSON may reorder keys, and write 1.0 as 1. Neither counts as an edit."""
    with_floats = json.loads(json.dumps(value), parse_int=float)
    return xxhash.xxh3_64_hexdigest(json.dumps(with_floats, sort_keys=True).encode())
