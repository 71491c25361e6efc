"""Write a step that is one `Chain` and a `Sampler` as a program, which needs neither ONNX nor a runtime."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnx_ir as ir

from qsample.bundle.manifest import Manifest, ProgramDetails
from qsample.bundle.program import PROGRAM, VERSION, Input, Module, Program, Settings, Stored
from qsample.exporter.editing import inputs, weight
from qsample.exporter.targets.native.program.fusing import BOUNDED, MODULES, UNFUSED
from qsample.kernels import DOMAIN, SAMPLER_INPUTS

_OUTPUTS = ("logits", "hidden_states")
# What describes a padded step, or a cache with a row for each slot.
_OF_A_GRAPH = {"input_ids", "start_position", "num_tokens", "num_drafts", "mask_index", "ring"}
_OF_A_GRAPH |= {"key_cache", "value_cache", "key_cache_out", "value_cache_out", "state_out"}


class Contexts(NamedTuple):
    usual: int  # the context that a program opens with: the export's if one was asked for, or else the model's own
    longest: int  # the model's own


def with_program(
    manifest: Manifest,
    step: ir.Model,
    contexts: Contexts,
    store_weights: Callable[[list[ir.Value]], None],
    folder: Path,
) -> Manifest:
    """Write the program of a native step. Returns the manifest with that, or else with the reason that it has none."""
    if UNFUSED in step.metadata_props:
        return replace(manifest, unfused=step.metadata_props[UNFUSED])
    chain, sampler = (node for node in step.graph if node.domain == DOMAIN)  # any others are the user's processors
    store_weights([value for node in (chain, sampler) for value in inputs(node) if value.is_initializer()])
    is_unbounded = BOUNDED not in step.metadata_props
    usual, longest = contexts if is_unbounded else [manifest.max_context] * 2
    return replace(
        manifest, program=ProgramDetails(VERSION, _write(chain, sampler, folder), usual, longest, is_unbounded)
    )


def _write(chain: ir.Node, sampler: ir.Node, folder: Path) -> tuple[str, ...]:
    """Returns the program's file name, and then those of the weights."""
    outputs = [str(value.name) for value in chain.outputs if value.name in _OUTPUTS]
    operations: list[dict[str, Any]] = [{} for _ in range(chain.attributes["steps"].as_int())]
    for key, attribute in chain.attributes.items():
        number, _, name = key.partition(".")
        if name == "out" and (made := chain.outputs[attribute.as_int()].name) in outputs:
            operations[int(number)][name] = outputs.index(made)
        elif name and name != "out" and name not in _OF_A_GRAPH:
            operations[int(number)][name] = attribute.value
    # Whoever runs a program gives its sampler the inputs of every built-in processor, whichever the graph has.
    settings: Settings = {name: sampler.attributes[name].as_int() for name in ("num_valid", "max_top_k", "ahead")}
    usual = [each for each in _inputs(sampler) if each.stored or each.name in SAMPLER_INPUTS]
    modules = [each for at, own in enumerate(operations) for each in _modules(at, own.pop(MODULES, "[]"))]
    program = Program(VERSION, _inputs(chain), operations, outputs, usual, settings, modules)
    (folder / PROGRAM).write_bytes(msgspec.json.encode(program))
    return (PROGRAM, *sorted({each.stored.file for each in (*program.inputs, *program.sampler_inputs) if each.stored}))


def _modules(operation: int, listed: str) -> Iterator[Module]:
    first_row = 0
    for name, rows in json.loads(listed):
        if name is not None:
            yield Module(name, operation, first_row, rows)
        first_row += rows


def _inputs(node: ir.Node) -> list[Input]:
    return [Input(str(value.name), _stored(value) if value.is_initializer() else None) for value in inputs(node)]


def _stored(value: ir.Value) -> Stored:
    tensor = weight(value)
    assert isinstance(tensor, ir.ExternalTensor)
    return Stored(str(tensor.location), tensor.offset or 0, tensor.dtype.numpy().name, tuple(tensor.shape.numpy()))
