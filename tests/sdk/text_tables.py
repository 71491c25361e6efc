"""Folders that hold only a bundle's text, and requests to tests/sdk/programs/text_tables.c."""

import json
from dataclasses import replace

from qsample.bundle import CHAT_TEMPLATE, TOKENIZER, Bundle, write_manifest
from qsample.exporter.text_tables.writing import write_text_tables

BAD_ARGUMENT, BAD_BUNDLE, UNSUPPORTED = 1, 3, 4


def text_bundle(model, folder, core, template=None, **generation):
    """A folder with the manifest of the bundle `model`, a tokenizer, perhaps a template, and their tables."""
    folder.mkdir()
    (folder / TOKENIZER).write_text(core.to_str(), encoding="utf-8")
    if template is not None:
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())
    manifest = Bundle(model).manifest
    manifest = replace(manifest, generation=replace(manifest.generation, **generation))
    for name in manifest.files:
        if not name.startswith(("tokenizer", "chat")):
            (folder / name).touch()  # a manifest must list its graphs, which nothing here opens
    write_text_tables(folder, manifest)
    write_manifest(folder, manifest)
    return folder


def ask(build, requests):
    """The replies, with each error as its code and its message."""
    result = build.run("text_tables", input="".join(json.dumps(each) + "\n" for each in requests))
    assert (result.returncode, result.stderr) == (0, "")
    replies = list(map(json.loads, result.stdout.splitlines()))
    assert len(replies) == len(requests)
    for reply in filter(None, replies):
        for key in ("tokenizer", "chat", "error"):
            if reply.get(key):
                reply[key] = reply[key][0], bytes.fromhex(reply[key][1]).decode()
    return replies


def opening(folder):
    return {"open": str(folder)}


def encoding(text):
    return {"text": text.encode().hex()}
