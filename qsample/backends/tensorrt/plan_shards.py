"""What TensorRT needs before a plan may hold collectives, as that of each shard does."""

from typing import Any

from packaging.version import Version

from qsample.backends.cuda.driver import Gpu
from qsample.bundle import Bundle
from qsample.errors import QsampleError

LEAST_TENSORRT = "10.16"  # the first with collective layers and `set_communicator`
LEAST_CAPABILITY = (8, 0)
PREVIEW_FEATURE = "MULTIDEVICE_RUNTIME_10_16"  # TensorRT 11 and TensorRT-RTX have no such name, and need none
INSTEAD = "export with --pipeline-parallel in place of --tensor-parallel"


def is_shard(bundle: Bundle) -> bool:
    return bundle.manifest.options.tensor_parallel > 1


def check_library(trt: Any, bundle: Bundle) -> None:
    if is_shard(bundle) and trt.__name__ == "tensorrt" and Version(trt.__version__) < Version(LEAST_TENSORRT):
        message = f"shards need tensorrt {LEAST_TENSORRT} or later, and this is {trt.__version__}"
        raise QsampleError(f"{message}: upgrade it, or {INSTEAD}", field="backend")


def check_gpu(gpu: Gpu, bundle: Bundle) -> None:
    if is_shard(bundle) and gpu.capability < LEAST_CAPABILITY:
        message = "TensorRT joins shards only from compute capability {}.{}".format(*LEAST_CAPABILITY)
        raise QsampleError(f"{message}, and this GPU is {gpu}: {INSTEAD}", field="backend")


def allow_collectives(trt: Any, config: Any) -> None:
    if (feature := getattr(trt.PreviewFeature, PREVIEW_FEATURE, None)) is not None:
        config.set_preview_feature(feature, True)
