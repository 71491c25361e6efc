"""The C library's project: its names, its install, its messages, and its builds for other systems."""

import hashlib
import os
import re
import shutil
import struct
import subprocess

import pytest

from qsample import LLM, SamplingParams
from qsample.backends.native.program import thread_count
from tests.examples.cases import program
from tests.sdk import builds
from tests.sdk.c_requests import assert_same

pytestmark = pytest.mark.system
SETTINGS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3}
RECORDS = [
    {
        "prompt": "Café ☕ at\r\nnine",
        "seed": 1,
        "temperature": 0.8,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        **SETTINGS,
    },
    {"messages": [{"role": "user", "content": "Hello 😀"}], "seed": 2, "min_p": 0.05, **SETTINGS},
    {"prompt": list(range(5, 45)), "seed": 3, "temperature": 0, **SETTINGS},
]
APP = """
#include <qsample.h>
#include <stdio.h>
int fail, allocate, refuse, draw, SAMPLER;
int main(int count, char **arguments) {
    qsample_model *model;
    if (count != 2 || qsample_open(arguments[1], NULL, &model, NULL)) return 1;
    printf("%d", qsample_describe(model).vocab_size);
    qsample_close(model);
}
"""
APP_PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(app C)
find_package(qsample REQUIRED)
foreach(kind static shared)
    add_executable(${kind} app.c)
    target_link_libraries(${kind} qsample::${kind})
endforeach()
"""


def output_of(name, *arguments):
    return subprocess.check_output([program(name), *arguments], text=True)


def public_names(build):
    return set(re.findall(r"\b(qsample_\w+)\(", (build.project / "include/qsample.h").read_text()))


def test_the_libraries_show_an_app_only_names_of_their_own(built):
    def names(*arguments):
        return set(output_of("nm", "--defined-only", "--just-symbols", *arguments).split())

    release, with_onnxruntime = built("release"), built("onnxruntime")
    with_onnxruntime.make("qsample_shared")
    with_onnxruntime.make("qsample_static")
    for folder in (release.project / "build", with_onnxruntime.folder / "qsample"):
        assert names("--dynamic", folder / "libqsample.so") == public_names(release)
        archived = names("--extern-only", folder / "libqsample.a")
        assert archived > public_names(release)
        assert [name for name in archived if not name.startswith("qsample_")] == []
    assert "onnxruntime" not in output_of("readelf", "--dynamic", release.project / "build/libqsample.so")


def test_an_app_finds_the_installed_libraries(built, bundle, tmp_path):
    builds.cmake("--install", built("release").project / "build", "--prefix", tmp_path / "prefix")
    (tmp_path / "app.c").write_text(APP)
    (tmp_path / "CMakeLists.txt").write_text(APP_PROJECT)
    builds.cmake("-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    builds.cmake("--build", tmp_path / "build")
    for kind in ("static", "shared"):
        assert subprocess.check_output([tmp_path / "build" / kind, bundle("llama")]) == b"320"
    assert b"--model" in subprocess.check_output([tmp_path / "prefix/bin/qsample-run", "--help"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-DMSVC=1", "need GCC or Clang"),
        ("-DCMAKE_IGNORE_PATH=/usr/include;/usr/include/cjson", "apt install libcjson-dev"),
        ("-DQSAMPLE_WITH_ONNXRUNTIME=ON -DQSAMPLE_ONNXRUNTIME_INCLUDE=", "Set QSAMPLE_ONNXRUNTIME_INCLUDE"),
    ],
)
def test_what_is_missing_is_named(shared, tmp_path, option, message):
    command = [program("cmake"), "-S", builds.written_project(shared), "-B", tmp_path, *option.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and message in " ".join(result.stderr.split())


def test_the_releases_that_are_built_here_are_those_that_a_user_downloads(shared):
    pinned = re.findall(r"\b[0-9a-f]{64}\b", (builds.written_project(shared) / "cmake/from_sources.cmake").read_text())
    archives = builds.SOURCES.glob("*.orig.tar.gz")
    assert sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in archives) == sorted(pinned) != []


@pytest.mark.parametrize("kind", ["onnxruntime", "windows"])
def test_the_system_does_what_the_library_expects(built, tmp_path, kind):
    (tmp_path / "ones").write_bytes(b"\1" * 100_000)
    result = built(kind).run("system_layer", "ones", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    default, allowed = map(int, result.stdout.split())
    assert 1 <= default <= allowed
    assert kind == "windows" or (default, allowed) == (thread_count(None), len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("kind", ["windows", "arm"])
def test_another_system_gives_this_ones_bits(built, bundle, monkeypatch, kind):
    for folder in (bundle("llama", quantize="int8"), bundle("gemma4"), bundle("qwen3-next")):
        assert_same(built(kind), LLM(folder), folder, RECORDS, "--threads", 2)
    llm = LLM(bundle("llama"))
    monkeypatch.setenv("QSAMPLE_ISA", "plain")
    assert_same(built(kind), llm, bundle("llama"), RECORDS)


def test_windows_takes_any_path_and_any_argument_and_adds_no_carriage_return(built, bundle, llm, tmp_path):
    folder = shutil.copytree(
        bundle("llama"), tmp_path / ("long " * 30 + "é") / ("模型 " * 30 + "😀" + "x" * 30) / ("y" * 50)
    )
    (expected,) = llm.generate("Café 😀", SamplingParams(seed=1, max_tokens=12))
    flags = ["--model", folder, "--prompt", "Café 😀", "--seed", 1, "--max-tokens", 12]
    result = built("windows").run("qsample-run", *flags, input=b"")
    assert result.stdout == f"{expected.text}\n".encode(), result.stderr


def test_the_dll_exports_the_header_and_needs_only_windows(built, bundle):
    windows = built("windows")
    result = windows.run("qsample-chat", bundle("llama"), input="Hello\n")
    assert result.returncode == 0 and result.stdout, result.stderr
    described = output_of("x86_64-w64-mingw32-objdump", "-p", windows.folder / "libqsample.dll")
    assert set(re.findall(r"^\t\[ *\d+\] (\w+)$", described, re.MULTILINE)) == public_names(windows)
    assert set(re.findall(r"DLL Name: (\S+)", described.replace("KERNEL", "kernel"))) == {
        "kernel32.dll",
        "msvcrt.dll",
        "bcrypt.dll",
    }


def test_it_builds_for_macos(built):
    macos = built("macos")
    macos.make("qsample-run")
    macos.make("qsample_shared")
    for path in (macos.folder / "qsample-run", macos.folder / "qsample/libqsample.dylib"):
        assert struct.unpack_from("<II", path.read_bytes()) == (0xFEEDFACF, 0x0100000C)  # Mach-O for arm64
