"""The exported folder: its manifest, its files and the layout of its state (see docs/reference/bundles.md)."""

# ruff: noqa: F401
from qsample.bundle.folder import (
    ATTACHED,
    CHAT_TEMPLATE,
    MODEL,
    MTP,
    QNN_CONTEXT,
    RANK,
    SPEECH,
    TOKENIZER,
    Bundle,
    Runnable,
    Runtime,
    is_bundle,
)
from qsample.bundle.manifest import FORMAT_VERSION, MANIFEST, Generation, Manifest, Source, checksum, write_manifest
