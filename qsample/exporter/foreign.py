"""Read the files that Optimum or onnxruntime-genai wrote beside an ONNX decoder."""

import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir

from qsample.bundle import MODEL, Generation, Source
from qsample.errors import QsampleError
from qsample.limits import MAX_POSITION
from qsample.signature import Port, Role
from qsample.store.checkpoint import Checkpoint
from qsample.store.hub.contents import short_name
from qsample.store.recipe import Recipe

_CONFIG, _GENAI_CONFIG = "config.json", "genai_config.json"
_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")


@dataclass(frozen=True)
class Foreign:
    graph: Path
    beside: Checkpoint | None  # the graph's folder, if that has a config
    own_tokenizer: Any = None  # the caller's choices, over what lies beside the graph
    max_context: int | None = None

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The model's settings: those of onnxruntime-genai's config, over those of transformers'."""
        if self.beside is None:
            return {}
        genai = _table(self.beside.read_json(_GENAI_CONFIG), "model")
        return self.beside.read_json(_CONFIG) | genai | _table(genai, "decoder")

    def _size(self, *names: str) -> int | None:
        return next((value for name in names if type(value := self._config.get(name)) is int and value > 0), None)

    @property
    def context(self) -> int:
        stated = self._size("context_length", "max_position_embeddings", "n_positions")
        return min(self.max_context or stated or MAX_POSITION, MAX_POSITION)

    @property
    def vocab_size(self) -> int | None:
        return self._size("vocab_size")

    @cached_property
    def tokenizer(self) -> Any:
        if self.beside is None or self.own_tokenizer is not None:
            return self.own_tokenizer
        from qsample.exporter import source

        try:
            return source.load_tokenizer(self.beside)
        except QsampleError as error:
            warnings.warn(f"the bundle takes and gives token ids only: {error}", stacklevel=2)
            return None

    def write_assets(self, folder: Path) -> Source:
        source = Source(short_name(self.graph.name), None, "", None)
        if self.beside is None and self.tokenizer is None:
            return source
        from qsample.exporter import assets

        if self.tokenizer is not None:
            assets.write_tokenizer(self.tokenizer, folder)
        return source if self.beside is None else assets.write_license(self.beside, folder)

    def generation(self, vocab_size: int) -> Generation:
        if self.beside is None and self.tokenizer is None:
            return Generation()
        from qsample.exporter import assets

        ids = {name: self._config.get(name) for name in ("eos_token_id", "bos_token_id")}
        config = SimpleNamespace(vocab_size=vocab_size, **ids)
        settings = self.beside or Checkpoint(self.graph.name, None, self.graph.parent, "", Recipe())
        return assets.generation(settings, config, self.tokenizer)

    def own_inputs(self, graph: ir.Graph) -> tuple[Port, ...]:
        """The graph's inputs other than `input_ids`. A cache is linked to its output, and sized from the config."""
        outputs, ports = {value.name for value in graph.outputs}, []
        for value in graph.inputs:
            if value.is_initializer() or value.name == "input_ids":
                continue
            shape = tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape or ())
            port = Port(str(value.name), "" if value.dtype is None else value.dtype.numpy().name, shape)
            past = _PAST.fullmatch(port.name)
            if past and f"present.{past[1]}" in outputs and len(shape) == 4:
                batch, heads, length, size = shape
                heads = heads if isinstance(heads, int) else self._size("num_key_value_heads") or heads
                size = size if isinstance(size, int) else self._size("head_size", "head_dim") or size
                port = replace(port, shape=(batch, heads, length, size), output=f"present.{past[1]}")
                port = replace(port, role=Role.CACHE, time_axis=2)
            ports.append(port)
        return tuple(ports)


def find_foreign(path: Path) -> Foreign:
    """Find the graph that `path` is or holds, and its config. The Hub's repos keep graphs in an `onnx/` subfolder."""
    graph = _graph_in(path) if path.is_dir() else path
    parent = graph.absolute().parent
    for folder in (parent, parent.parent) if parent.name == "onnx" else (parent,):
        if (folder / _CONFIG).is_file() or (folder / _GENAI_CONFIG).is_file():
            beside = Checkpoint(str(folder), None, folder, "", Recipe())
            genai = _table(beside.read_json(_GENAI_CONFIG), "model")
            kind = beside.read_json(_CONFIG).get("model_type") or genai.get("type")
            return Foreign(graph, replace(beside, model_type=str(kind or "")))
    return Foreign(graph, None)


def _graph_in(folder: Path) -> Path:
    graphs = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    usual = [path for name in (MODEL, "decoder_model_merged.onnx") for path in graphs if path.name == name]
    if usual or len(graphs) == 1:
        return (usual or graphs)[0]
    if not graphs:
        raise QsampleError(f"{folder} holds no .onnx file. For a transformers checkpoint, use `qsample export`.")
    raise QsampleError(f"{folder} holds several graphs, so name one: {', '.join(path.name for path in graphs):.300}")


def _table(content: dict[str, Any], key: str) -> dict[str, Any]:
    return content[key] if isinstance(content.get(key), dict) else {}
