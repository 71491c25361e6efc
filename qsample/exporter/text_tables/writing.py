"""Write a bundle's text tables, or the reason why it has none."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from qsample.bundle import CHAT_TEMPLATE, TOKENIZER, Bundle, Manifest, checksum
from qsample.bundle.manifest import key_checksum
from qsample.errors import first_line
from qsample.exporter.text_tables.chat_table import compile_chat
from qsample.exporter.text_tables.packing import VERSION, Json, NotCovered
from qsample.exporter.text_tables.tokenizer_table import compile_tokenizer
from qsample.limits import MAX_POSITION
from qsample.runtime.preparation import Preparation

TOKENIZER_TABLE, TOKENIZER_DATA, CHAT_TABLE = "tokenizer_table.json", "tokenizer_table.bin", "chat_table.json"
_CHAT_SETTINGS = ("special_tokens", "reasoning_formats", "has_only_own_formats")  # those of `generation` that matter
_REMEMBERED = 4

_compiled: dict[str, dict[str, bytes]] = {}  # the latest tables, by what they were made from


class _Unfinished(Bundle):
    """A bundle whose manifest is not written yet."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._given = manifest
        super().__init__(path)

    def _read_manifest(self) -> Manifest:
        return self._given


def write_text_tables(folder: Path, manifest: Manifest) -> None:
    """Compile the tokenizer and the chat template that are in `folder`, if any, before its manifest is written."""
    files = {name: checksum(folder / name) for name in (TOKENIZER, CHAT_TEMPLATE) if (folder / name).is_file()}
    if TOKENIZER not in files:
        return
    made_from = {name: file.xxh3_128 for name, file in files.items()}
    settings = {key: key_checksum(value) for key, value in asdict(manifest.generation).items() if key in _CHAT_SETTINGS}
    key = json.dumps([made_from, settings])
    if key not in _compiled:
        bundle = _Unfinished(folder, replace(manifest, files=files, max_context=MAX_POSITION))
        _compiled[key] = _compile(bundle, made_from, settings)
    for name, content in _compiled[key].items():
        (folder / name).write_bytes(content)
    if len(_compiled) > _REMEMBERED:
        del _compiled[next(iter(_compiled))]


def _compile(bundle: Bundle, made_from: dict[str, str], settings: Json) -> dict[str, bytes]:
    header = {"version": VERSION, "made_from": {TOKENIZER: made_from[TOKENIZER]}}
    preparation = Preparation(bundle)
    try:
        table, data = compile_tokenizer(preparation.needs_tokenizer().core)
        files = {TOKENIZER_TABLE: _encoded(header | table), TOKENIZER_DATA: data}
    except Exception as error:  # `tokenizers` raises no narrower type, and no tokenizer may stop an export
        return {TOKENIZER_TABLE: _refusal(header, error)}
    if CHAT_TEMPLATE in made_from:
        header = {"version": VERSION, "made_from": made_from, "generation": settings}
        try:
            files[CHAT_TABLE] = _encoded(header | compile_chat(preparation))
        except Exception as error:  # nor may a template, which can write anything
            files[CHAT_TABLE] = _refusal(header, error)
    return files


def _encoded(table: Json) -> bytes:
    text = json.dumps(table)
    if "\\u0000" in text:  # which would end a string in C
        raise NotCovered("it writes or looks for a zero byte")
    return text.encode() + b"\n"


def _refusal(header: Json, error: Exception) -> bytes:
    return json.dumps(header | {"refusal": first_line(error)[:300]}).encode() + b"\n"
