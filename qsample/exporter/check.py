"""The comparison that ends every export: each graph, through a real back end, against the eager modules."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qsample.backends import Setup
from qsample.backends.onnxruntime.vision import TileEncoder
from qsample.bundle import MTP, Bundle, checksum
from qsample.bundle.manifest import DENSE, PROCESSORS, VISION, graph_file
from qsample.bundle.program import PROGRAM
from qsample.errors import QsampleError, first_line
from qsample.exporter.passes import apply
from qsample.exporter.processors.tracing import Traced
from qsample.exporter.reference import IMAGE_SPAN, Expected, ExpectedImage, eager_sampler, play_probe
from qsample.exporter.targets import targets_of
from qsample.exporter.targets.target import Target
from qsample.params import PARAMETERS, SamplingParams
from qsample.runtime.batch import Batch
from qsample.runtime.padded_runs import ByToken
from qsample.runtime.request import Request
from qsample.runtime.self_test import passes_self_test
from qsample.signature import IMAGE_EMBEDDINGS, IMAGE_REMAINING

# Root-mean-square error of the top log-probabilities, over the spread of the logits. A wrong graph scores 1 or more.
EXACT, ROUNDED = 2e-4, 0.1
# One row for each path through the sampler.
_SHORTLIST = SamplingParams(logprobs=0, temperature=0.8, top_k=20, top_p=0.95, repetition_penalty=1.3)
_DENSE = SamplingParams(logprobs=0, top_p=0.99, frequency_penalty=0.5)
_GREEDY = SamplingParams(logprobs=0, temperature=0)
# The dense row also uses those of these that the bundle was exported with.
_BUILT_IN: dict[str, Any] = {"repeat_last_n": 5, "dry_multiplier": 1.0, "dry_allowed_length": 0, "top_n_sigma": 3.0}
_BUILT_IN |= {"typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.05}


def check(bundle: Bundle, expected: Expected, processors: Sequence[Any] = ()) -> None:
    """`processors` are those of the export's options."""
    options = bundle.manifest.options
    trial = next((each.findings.trial for each in processors if isinstance(each, Traced)), {})
    built_in = {name: x for name, x in _BUILT_IN.items() if PARAMETERS[name].processor in processors}
    settings = [replace(_DENSE, extra=trial, **built_in), replace(_SHORTLIST, extra=trial)]
    checked = [(graph_file(name), name, target) for name, target in targets_of(options).items()]
    checked += [
        (PROGRAM, name, target) for _, name, target in checked if target.has_program and bundle.manifest.program
    ]
    for file, name, target in checked:
        try:
            with _only(bundle, name, target) as alone:
                if file != PROGRAM:
                    alone.manifest = replace(alone.manifest, program=None)
                errors, of_others, wrong_tokens = _compare(alone, expected, target.checked_on, settings)
                if expected.image is not None and file != PROGRAM:
                    of_others.append(_encoder_error(alone, expected.image, target.checked_on))
        except Exception as failure:
            raise QsampleError(f"the exported {file} does not run on the CPU: {first_line(failure)}") from failure
        # Weights that are rounded again differ from the source's by enough to send a token to another expert.
        typical = np.median if target.rounds_again and options.quantize in ("int8", "int4") else np.mean
        error = float(np.sqrt(np.max([typical(errors), *of_others])))
        limit = EXACT if options.dtype == "float32" and options.quantize is None else ROUNDED
        if not error <= limit:
            raise QsampleError(
                f"the exported {file} disagrees with the source model (relative logit error {error:.2g}, "
                f"limit {limit:g}), so no bundle was written. The model does something that the graph does not carry."
            )
        if wrong_tokens:
            raise QsampleError(
                f"the exported {file} draws other tokens than the sampler does, so no bundle was written"
            )


@contextmanager
def _only(bundle: Bundle, target_name: str, target: Target) -> Iterator[Bundle]:
    """Yield `bundle` with just one target's graphs, in a form that the CPU can run."""
    with ExitStack() as cleanup:
        alone = _only_in_folder(bundle, target_name, target, cleanup)
        if bundle.manifest.ranks:
            alone.opened_ranks = [_only_in_folder(rank, target_name, target, cleanup) for rank in bundle.ranks]
        yield alone


def _only_in_folder(bundle: Bundle, target_name: str, target: Target, cleanup: ExitStack) -> Bundle:
    manifest, passes = bundle.manifest, target.check_passes(bundle.manifest.options)
    files, details = dict(manifest.files), {}
    graphs = {name: each for name, each in manifest.graphs.items() if name == PROCESSORS}
    for name, graph in manifest.graph_details.items():
        if graph.target != target_name:
            continue
        graphs[name], details[name] = manifest.graphs[name], replace(graph, requires={target.checked_on: "0"})
        if passes and graph.purpose not in (DENSE, VISION):
            model, for_cpu = ir.load(bundle.graph(name)), bundle.path / f"check.{name}.onnx"
            apply(passes, model)
            cleanup.callback(for_cpu.unlink, missing_ok=True)
            ir.save(model, for_cpu)
            files[for_cpu.name] = checksum(for_cpu)
            graphs[name] = (for_cpu.name, *graphs[name][1:])
            details[name] = replace(details[name], signature=graph.signature.in_float32())
    alone = copy(bundle)
    alone.manifest = replace(manifest, files=files, graphs=graphs, graph_details=details)
    return alone


def _compare(
    bundle: Bundle, expected: Expected, backend: str, settings: list[SamplingParams]
) -> tuple[list[float], list[float], int]:
    """Returns the mean squared relative errors by position, those of any scoring graph, and the wrong tokens."""
    manifest = bundle.manifest
    rows = min(manifest.options.batch_size or len(expected.ids), len(expected.ids))
    ids, logprobs = expected.ids[:rows], expected.logprobs[:rows]
    is_model = manifest.kind != "sampler"
    batch = Batch(backend, bundle, Setup(rows, torch.get_num_threads(), logits=is_model, low_memory=True))
    eager = eager_sampler(bundle, rows)
    wrong_tokens = int(not passes_self_test(batch, bundle))
    play_probe(batch, manifest)

    compared = range(ids.shape[1] - logprobs.shape[1] + 1, ids.shape[1] + 1)  # lengths
    # An MTP head keys its noise one position ahead of the sampler alone.
    for slot, params in zip(range(rows), [_GREEDY] * rows if manifest.kind == MTP else settings, strict=False):
        for each in (batch, eager):
            each.admit(slot, Request([], compared[0], params, slot, frozenset(), 0))

    errors, of_scoring, start = [], [], 0
    for end in [*range(manifest.max_chunk, compared[0], manifest.max_chunk), *compared]:
        wanted, chunks = logprobs[:, max(0, end - compared[0])], ids[:, start:end].tolist()
        given = {} if is_model else {"logits": np.ascontiguousarray(wanted[:, None])}
        images = _image_inputs(expected.image, end) if expected.image and not start else {}
        is_scored = batch.backend.can_score and end == compared[0]
        outputs = batch.run(range(rows), chunks, given, by_token=images, targets=chunks if is_scored else None)
        drawn = eager.run(range(rows), chunks, {"logits": outputs["logits"][:, :1]} if is_model else given)
        wrong_tokens += int(np.count_nonzero(outputs["tokens"][:, :1] != drawn["tokens"]))
        if end in compared:
            best = [outputs[name][:, 0] for name in ("top_ids", "top_logprobs")]
            errors.append(_differences(*best, wanted=wanted[:, : manifest.num_valid]))
        if is_scored:
            best = [outputs[name][:, end - start - 1] for name in ("scored_ids", "scored_logprobs")]
            of_step = torch.tensor(outputs["logits"][:, 0]).log_softmax(-1).numpy()
            of_scoring.append(_differences(*best, wanted=of_step[:, : manifest.num_valid]))
        start = end
    spread = logprobs.std(-1).mean() + 1e-6
    by_position = np.square(np.divide(errors, spread)).mean(-1).ravel().tolist()
    return by_position, [float(np.square(each / spread).mean()) for each in of_scoring], wrong_tokens


def _image_inputs(image: ExpectedImage, length: int) -> ByToken:
    """The inputs that put part of a tile in the first row's first chunk, which has this length."""
    embeddings, remaining = (np.zeros((length, width), np.float32) for width in (image.embeddings.shape[1], 1))
    embeddings[IMAGE_SPAN], remaining[IMAGE_SPAN, 0] = image.in_span, np.arange(len(image.in_span), 0, -1)
    return {0: {IMAGE_EMBEDDINGS: embeddings, IMAGE_REMAINING: remaining}}


def _encoder_error(bundle: Bundle, image: ExpectedImage, backend: str) -> float:
    """The mean squared error of a tile's embeddings, over their variance."""
    found = TileEncoder(backend, bundle, Setup(1, torch.get_num_threads(), low_memory=True))(image.tile)
    return float(np.square(found - image.embeddings).mean() / (image.embeddings.var() + 1e-12))


def _differences(ids: np.ndarray, found: np.ndarray, *, wanted: np.ndarray) -> np.ndarray:
    """How the graph's top log-probabilities differ from the source's for the same ids, and from its best."""
    ids, found = ids[:, : wanted.shape[1]], found[:, : wanted.shape[1]]
    best = -np.sort(-wanted)[:, : found.shape[1]]
    return np.hstack([found - np.take_along_axis(wanted, ids, 1), found - best])
