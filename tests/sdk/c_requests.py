"""What the tests of the C library share: requests as `qsample-run` reads them, and bundles with other text."""

import json
import shutil
from dataclasses import replace

import numpy as np

from qsample import SamplingParams
from qsample.bundle import Bundle, write_manifest
from qsample.exporter.text_tables.writing import write_text_tables

COMPARED = ("text", "token_ids", "finish_reason", "seed", "logprobs", "top_logprobs", "reasoning")


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def in_c(build, folder, records, *flags, status=0):
    """`qsample-run`'s completions."""
    result = build.run("qsample-run", "--model", folder, "--input", "-", "--json", *flags, input=lines(records))
    assert result.returncode == status, result.stderr
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def in_python(llm, records):
    prompts = [each["prompt"] if "prompt" in each else llm.chat_prompt(each["messages"]) for each in records]
    settings = [{name: each[name] for name in each.keys() - {"prompt", "messages"}} for each in records]
    return [vars(done) for done in llm.generate(prompts, [SamplingParams(**each) for each in settings])]


def bits(completion):
    """What must be equal in the two, with log-probabilities as the float32 that they are."""
    own = {name: completion[name] for name in COMPARED}
    own["logprobs"] = own["logprobs"] and np.float32(own["logprobs"]).tolist()
    own["top_logprobs"] = own["top_logprobs"] and [
        [(int(token), np.float32(value)) for token, value in top.items()] for top in own["top_logprobs"]
    ]
    return own


def assert_same(build, llm, folder, records, *flags):
    found = in_c(build, folder, records, *flags)
    for record, own, expected in zip(records, found, in_python(llm, records), strict=True):
        assert bits(own) == bits(expected), record
    return found


def with_tables(folder):
    """Compile the tables again, for a bundle whose tokenizer or template a test has replaced."""
    manifest = Bundle(folder).manifest
    write_text_tables(folder, manifest)
    write_manifest(folder, replace(manifest, files={}))
    return folder


def with_defaults(source, folder, defaults):
    """A copy whose `generation.defaults` a user has edited."""
    shutil.copytree(source, folder)
    manifest = json.loads((folder / "qsample.json").read_text())
    manifest["generation"]["defaults"] = defaults
    (folder / "qsample.json").write_text(json.dumps(manifest))
    return folder
