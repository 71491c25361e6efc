"""Which builds of ONNX Runtime are installed. They all unpack into one folder, so two of them break each other."""

from importlib import metadata

BUILDS = ("onnxruntime", "onnxruntime-gpu")
SWAP = "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install 'onnxruntime-gpu[cuda,cudnn]'`"


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def overlap() -> str | None:
    """What to tell the user if both builds are installed."""
    found = [f"{name} {number}" for name in BUILDS if (number := version(name))]
    if len(found) < 2:
        return None
    return f"{' and '.join(found)} are installed over each other. To use a GPU, run {SWAP}."
