"""The exported folder: its manifest, its files and the layout of its state (see docs/bundles.md)."""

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
from qsample.bundle.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    File,
    Generation,
    Manifest,
    Source,
    checksum,
    write_manifest,
)

__all__ = [
    "ATTACHED",
    "CHAT_TEMPLATE",
    "FORMAT_VERSION",
    "MANIFEST",
    "MODEL",
    "MTP",
    "QNN_CONTEXT",
    "RANK",
    "SPEECH",
    "TOKENIZER",
    "Bundle",
    "File",
    "Generation",
    "Manifest",
    "Runnable",
    "Runtime",
    "Source",
    "checksum",
    "is_bundle",
    "write_manifest",
]
