"""Describe the NVIDIA GPU that the benchmark runs on, as its driver does."""

import re

from qsample.backends.cuda.driver import Driver
from qsample.bench.machine import read_field

RELEASE_FILE = "/proc/driver/nvidia/version"


def describe() -> dict[str, object]:
    driver = Driver()
    gpu, version = driver.gpu(), driver("cuDriverGetVersion")
    cuda = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    release = re.search(r"\d+(\.\d+)+", read_field(RELEASE_FILE, "NVRM version") or "")
    return {
        "name": str(gpu),
        "memory GiB": round(gpu.memory / 2**30),
        "driver": f"{release[0]} {cuda}" if release else cuda,
    }


def bandwidth() -> float | None:
    """The peak of the GPU's memory in bytes a second, or None if the driver does not know its clock or its bus."""
    driver = Driver()
    device, attributes = driver("cuDeviceGet", 0), driver.api.CUdevice_attribute
    kilohertz = driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device)
    bits = driver("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device)
    return 2 * 1000 * kilohertz * bits / 8 or None  # the memory moves data on both edges of its clock
