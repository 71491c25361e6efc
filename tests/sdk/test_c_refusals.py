"""Whatever is wrong with a request, a bundle or the machine, the C library says so and does not crash."""

import ctypes
import json
import os
import random
import shutil
import subprocess
from dataclasses import asdict

import pytest

from qsample.bundle import Bundle, checksum
from qsample.bundle.manifest import encode_manifest
from tests.sdk.c_requests import in_c, with_defaults, with_tables
from tests.text.templates import with_format

pytestmark = pytest.mark.system

OK, BAD_ARGUMENT, TOO_LONG, BAD_BUNDLE, UNSUPPORTED, OUT_OF_MEMORY, SELF_TEST_FAILED, RUN_FAILED = range(8)
FUZZED = int(os.environ.get("QSAMPLE_FUZZ_CASES", "120"))  # for each model


def refusal(build, *flags, input=""):
    result = build.run("qsample-run", *flags, input=input)
    assert result.returncode in (1, 2) and result.stdout == "" and result.stderr.startswith("Error: "), result.stderr
    return result.stderr


def test_a_bad_flag_is_refused_by_name(built, bundle):
    for flags, message in [
        ("--top-p 1.5", "top_p must be a number between 0 and 1, got 1.5"),
        ("--temperature 0,8", 'temperature must be a number, got "0,8"'),
        ("--temperature nan", "temperature must be a number"),
        ("--temperature 1e", "temperature must be a number"),
        ("--top-p=.15e+1", "top_p must be a number between 0 and 1, got 1.5"),
        ("--top-k 2.5", "top_k must be an integer"),
        ("--max-tokens 0", "max_tokens must be an integer of at least 1, got 0"),
        ("--min-tokens 9 --max-tokens 3", "min_tokens (9) must not exceed max_tokens (3)"),
        ("--min-tokens 640", "min_tokens (640) does not fit in the context of 640"),
        ("--seed 18446744073709551616", "seed must be an integer between"),
        ("--logit-bias 320=1", "token id 320 in logit_bias is outside the vocabulary (0 to 319)"),
        ("--logit-bias 5", "ID=BIAS"),
        ("--stop-token-ids -1", "a token id in stop_token_ids must be an integer between 0 and 319"),
        (f"--stop {'a' * 1025}", "each of stop must have 1 to 1024 characters"),
        ("--extra echo=1", 'extra has "echo", which is not a setting of this bundle'),
        ("--temprature 1", 'unknown parameter "temprature"'),
        ("--regex a", "regex is only in qsample's Python package"),
        ("--num-beams 2", "num_beams is only in qsample's Python package"),
        ("--thinking-token-budget 3", "thinking_token_budget needs a prompt of messages"),
        ("--slots 0", "slots must be an integer between 1 and 1024"),
        ("--kv-cache int4", "kv_cache must be one of float32, float16, int8"),
        ("--max-context 641", "max_context must be at most 640"),
        ("--backend onnxruntime", "QSAMPLE_WITH_ONNXRUNTIME"),
        ("--input -", "exactly one of --prompt and --input"),
        ("--verbose --seed 1", "--verbose is unknown"),
        ("--seed", "--seed is unknown, or needs a value"),
    ]:
        assert message in refusal(built("release"), "--model", bundle("llama"), "--prompt", "a", *flags.split())


def test_a_bad_line_is_refused_by_number_before_anything_runs(built, bundle):
    for line, message in [
        ('{"prompt": "a"', "expected a JSON object"),
        ('{"prompt": "a", "messages": []}', "expected a JSON object"),
        ('{"prompt": [320]}', "token id 320 in the prompt is outside the vocabulary"),
        ('{"prompt": "a", "bad_words": [5, 6]}', "bad_words takes only strings"),
        ('{"prompt": "a", "temperature": [0.5, 0]}', "temperature has a value of the wrong type"),
        ('{"prompt": [1.5]}', "a token id must be an integer"),
        ('{"prompt": "a\\u0000b"}', "U+0000"),
        ('{"prompt": "a", "seed": 9007199254740993}', "as a string"),
        ('{"messages": [{"role": "user"}]}', "a role and a content"),
        ('{"messages": []}', "messages must not be empty"),
        (json.dumps({"prompt": "a" * 640}), "the prompt has 640 tokens"),
        (json.dumps({"prompt": "a" * 30000}), "over 20480 characters"),
    ]:
        text = f'\ufeff{{"prompt": "a"}}\r\n\r\n{line}\r\n'
        found = refusal(built("release"), "--model", bundle("llama"), "--input", "-", input=text)
        assert found.startswith("Error: -, line 3: ") and message in found


def test_the_shared_library_takes_nulls_and_bad_text_from_another_language(built, bundle):
    library = ctypes.CDLL(str(built("release").project / "build" / "libqsample.so"))
    model, request, error = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(516)

    def outcome(function, *arguments):
        return getattr(library, f"qsample_{function}")(*arguments, error), error.raw[4:].split(b"\0")[0].decode()

    assert outcome("open", None, None, ctypes.byref(model)) == (BAD_ARGUMENT, "bundle is NULL")
    assert outcome("open", bytes(bundle("llama")), None, ctypes.byref(model)) == (OK, "")
    found = outcome("submit_text", model, b"ab\xff", None, ctypes.byref(request))
    assert found == (BAD_ARGUMENT, "the prompt is not valid UTF-8 at byte 3") and not request
    assert outcome("submit_text", model, b"a" * 700, None, ctypes.byref(request))[0] == TOO_LONG
    assert outcome("submit_text", model, None, None, ctypes.byref(request)) == (BAD_ARGUMENT, "the prompt is NULL")
    assert outcome("submit_text", None, b"a", None, ctypes.byref(request)) == (BAD_ARGUMENT, "model is NULL")
    assert outcome("read", None, None) == (BAD_ARGUMENT, "request is NULL")
    assert (
        library.qsample_submit_ids(model, None, ctypes.c_size_t(2), None, ctypes.byref(request), None) == BAD_ARGUMENT
    )
    for function in (library.qsample_cancel, library.qsample_release, library.qsample_close):
        function(None)
    library.qsample_close(model)


def outcomes(build, folders):
    result = build.run("use_each", input="".join(f"{folder}\n" for folder in folders))
    assert (result.returncode, result.stderr) == (0, "")
    return [(int(line[0]), line[2:]) for line in result.stdout.splitlines()]


def rewrite(folder, manifest, name, content):
    """Replace a file, and make the manifest vouch for it."""
    (folder / name).write_bytes(content)
    files = manifest["files"] | {name: asdict(checksum(folder / name))}
    (folder / "qsample.json").write_bytes(encode_manifest(manifest | {"files": files}))


def test_a_damaged_bundle_is_refused_with_the_name_of_the_file(built, bundle, sampler_bundle, tmp_path):
    source = bundle("llama")
    manifest, weights = json.loads((source / "qsample.json").read_text()), Bundle(source).manifest.program.files[1]
    data, test = (source / weights).read_bytes(), json.loads((source / "self_test.json").read_text())
    for step in test["steps"][:2]:
        step["token"] += 1

    def writing(name, content):
        return lambda folder: (folder / name).write_bytes(content)

    def editing(**keys):
        return writing("qsample.json", json.dumps(manifest | keys).encode())

    cases = [
        (writing(weights, data[:-1] + bytes([data[-1] ^ 1])), BAD_BUNDLE, f"{weights} does not have its checksum"),
        (writing(weights, data[:-1]), BAD_BUNDLE, f"{weights} has {len(data) - 1} bytes"),
        (lambda folder: (folder / "program.json").unlink(), BAD_BUNDLE, "program.json: No such file"),
        (lambda folder: (folder / "qsample.json").unlink(), BAD_BUNDLE, "qsample.json: No such file"),
        (writing("qsample.json", b""), BAD_BUNDLE, "qsample.json is not JSON"),
        (editing(max_context=600), BAD_BUNDLE, "max_context was edited"),
        (editing(generation=manifest["generation"] | {"eos_token_ids": 1}), BAD_BUNDLE, "must be a list of token ids"),
        (editing(format_version=4), UNSUPPORTED, "Upgrade this library"),
        (editing(generation=manifest["generation"] | {"defaults": {"top_p": 2}}), BAD_BUNDLE, "defaults: top_p must"),
        (
            lambda folder: rewrite(folder, manifest, "self_test.json", json.dumps(test).encode()),
            SELF_TEST_FAILED,
            "samples wrongly",
        ),
        (
            writing("qsample.json", json.dumps(manifest, sort_keys=True).replace("1.0,", "1,").encode("utf-8-sig")),
            OK,
            "",
        ),
    ]
    folders = [shutil.copytree(source, tmp_path / f"é {index}") for index in range(len(cases))]
    for folder, (damage, _, _) in zip(folders, cases, strict=True):
        damage(folder)
    *found, of_sampler = outcomes(built("address"), [*folders, sampler_bundle(773)])
    for (code, message), (_, expected_code, part) in zip(found, cases, strict=True):
        assert code == expected_code and part in message
    assert of_sampler[0] == UNSUPPORTED and '"sampler"' in of_sampler[1]


def test_a_keys_checksum_is_pythons_for_any_value(built, bundle, tmp_path):
    folder = shutil.copytree(bundle("llama"), tmp_path / "own")
    rng = random.Random(0)
    numbers = [0.0, -0.0, 1e15, 1e16, 1e-4, 1e-5, 5e-324, 1e23, 2**63, 0.1 + 0.2]
    numbers += [round(rng.uniform(-9, 9), rng.randint(0, 17)) * 10.0 ** rng.randint(-30, 30) for _ in range(2000)]
    later = {"é😀": numbers, "b": '"\\\n\r\t\b\f\x01\x7f/\uffff', "a": [None, True, False, {}, []], "\uffff": 1}
    manifest = json.loads((folder / "qsample.json").read_text()) | {"from_a_later_release": later}
    (folder / "qsample.json").write_bytes(encode_manifest(manifest))
    assert outcomes(built("address"), [folder]) == [(OK, "")]


def test_a_bundle_that_takes_only_ids_says_why_and_still_runs(built, bundle, tmp_path):
    folder = with_defaults(bundle("llama"), tmp_path / "own", {})
    manifest = json.loads((folder / "qsample.json").read_text())
    manifest["files"] = {name: file for name, file in manifest["files"].items() if "_table" not in name}
    (folder / "qsample.json").write_text(json.dumps(manifest))
    build, record = built("release"), {"prompt": [5, 6], "seed": 1, "max_tokens": 4}
    assert "xport" in refusal(build, "--model", folder, "--prompt", "a", "--json")
    assert "With --json" in refusal(build, "--model", folder, "--input", "-", input=json.dumps(record))
    for flags in (["--stop", "a"], ["--dry-multiplier", 1]):
        assert "needs text" in refusal(
            build, "--model", folder, "--input", "-", "--json", *flags, input=json.dumps(record)
        )
    (found,), (expected,) = in_c(build, folder, [record]), in_c(build, bundle("llama"), [record])
    assert (found["text"], found["token_ids"]) == ("", expected["token_ids"])


def places_in(value):
    """Every container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutated(rng, content, keys=None):
    """The JSON of `content` with a few values changed, moved or removed, under the given top-level keys."""
    content = json.loads(json.dumps(content))
    places = list(places_in(content[rng.choice(keys)] if keys else content)) or [(content, rng.choice(keys))]
    for container, key in rng.sample(places, min(len(places), rng.choice([1, 1, 2, 4]))):
        other, other_key = rng.choice(places)
        old = container[key]
        near = [old + 1, old - 1, old * 2, old // 2, old + 16] if type(old) is int else []
        extremes = [None, -1, 0, 1, 2**24, 2**31, 2**53, 1e308, 0.5, "", "../x", [], {}, [[]], True]
        container[key] = json.loads(json.dumps(rng.choice([*near * 3, *[other[other_key]] * 6, *extremes])))
    return content


@pytest.mark.parametrize("name", ["llama", "long-gemma4", "qwen3.5"])
def test_no_change_to_what_it_parses_makes_it_crash(built, bundle, tmp_path, name):
    folder, rng = shutil.copytree(bundle(name), tmp_path / "own"), random.Random(name)
    files = {
        name: json.loads((folder / name).read_text()) for name in ("qsample.json", "program.json", "self_test.json")
    }
    manifest = files["qsample.json"]
    manifest |= {
        "key_checksums": {},
        "signature": None,
        "graph_details": {"native": manifest["graph_details"]["native"]},
    }
    read = [
        "vocab_size",
        "max_chunk",
        "num_valid",
        "program",
        "generation",
        "processing",
        "files",
        *["graph_details"] * 4,
    ]
    environment, codes = os.environ | {"ASAN_OPTIONS": "allocator_may_return_null=1"}, []
    settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen(built("address").command("use_each"), **settings) as process:
        for _ in range(FUZZED):
            changed = rng.choice([*files, "program.json"])
            texts = {name: json.dumps(content) for name, content in files.items()}
            texts[changed] = json.dumps(mutated(rng, files[changed], read if changed == "qsample.json" else None))
            if rng.random() < 0.05:
                texts[changed] = texts[changed][: rng.randrange(len(texts[changed]))]
            for name in ("program.json", "self_test.json"):
                (folder / name).write_text(texts[name])
                listed = json.dumps(manifest["files"][name])
                texts["qsample.json"] = texts["qsample.json"].replace(
                    listed, json.dumps(asdict(checksum(folder / name)))
                )
            (folder / "qsample.json").write_text(texts["qsample.json"])
            print(folder, file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, f"it crashed on {folder}, whose {changed} was changed"
            codes.append(int(line[0]))
    assert process.returncode == 0 and {OK, BAD_BUNDLE} <= set(codes)


def test_when_memory_runs_out_it_says_so_and_leaks_nothing(built, bundle, tmp_path):
    folder = with_tables(with_format(bundle("llama"), tmp_path / "own", "opens-thinking"))
    result = built("release").run("short_of_memory", folder, 1)
    assert result.returncode == 0, result.stdout[-100:]
    found = {tuple(map(int, line.split())) for line in result.stdout.splitlines()}
    assert {(code, leaked) for code, _, leaked in found} == {(OK, 0), (OUT_OF_MEMORY, 0)}
    assert (OK, 0, 0) not in found
