"""Measure how closely a bundle follows its source model, and whether its slots affect each other."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from qsample.backends import Setup, as_opened, check_settings, resolve
from qsample.backends.caching import Caching
from qsample.bundle import SPEECH, TOKENIZER, Bundle, Manifest
from qsample.errors import QsampleError
from qsample.exporter import source
from qsample.exporter.cache_type import PROSE
from qsample.exporter.reference import eager_sampler, play_probe
from qsample.progress import stages
from qsample.runtime.batch import Batch
from qsample.runtime.self_test import open_batch
from qsample.store.checkpoint import find
from qsample.store.sources import find_source
from qsample.text.tokenizer import Tokenizer
from qsample.textfile import read_text
from qsample.verify.dequantizing import dequantized
from qsample.verify.forcing import SLOTS, admit, forced, windows
from qsample.verify.report import Check, Report

LONG, LONG_SCORED = 4608, 32  # past the 4096-token windows that are common


class Limits(NamedTuple):
    logit_error: float | None
    kl: float | None
    agreement: float | None  # the least share of top tokens, and of sampled tokens, that must match


LIMITS = {
    "float32": Limits(5e-3, 1e-6, 0.97),
    "float16": Limits(None, 0.02, 0.75),
    "bfloat16": Limits(None, 0.02, 0.75),
    "int8": Limits(None, 0.03, 0.75),
    "fp8": Limits(None, 0.1, 0.5),
    "int4": Limits(None, 0.4, 0.35),
}


def verify(
    bundle: Bundle,
    *,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    checkpoint: str | None = None,
    base: str | None = None,
    text: str | None = None,
    tokens: int = 1024,
    max_kl: float | None = None,
    cache: Caching = Caching(),  # noqa: B008
    progress: bool = False,
) -> Report:
    check_settings(backend, SLOTS, threads, device)
    options = bundle.of_kind("model", SPEECH).manifest.options
    slots = options.batch_size or SLOTS
    manifest = as_opened(bundle, cache.check(), backend, slots).manifest
    precision = options.quantize or str(options.dtype)
    if manifest.weights and options.quantize:  # what the source lost to its own rounding is no difference from it
        precision = manifest.weights.rounded_to or "int8"
    limits = Limits(None, None, None) if options.sparsity else LIMITS[precision]
    limits = limits if max_kl is None else limits._replace(kl=max_kl)
    with stages("verify", 5, progress) as stage:
        stage("checksums")
        bundle.check_files()
        graph = bundle.ranks[-1].graph(options.targets[0])
        operators = sorted({node.op_type for node in ir.load(graph).graph.all_nodes()})
        report = Report(str(bundle.path), resolve(backend, bundle, slots), graph.name, operators)
        if options.sparsity and max_kl is None:
            report.notes.append("Pruning can cost any amount, so quality is only reported. --max-kl sets a limit.")

        stage("running the source model")
        ids = _token_ids(bundle, text)
        prose = ids[: min(tokens, manifest.max_context - 1)]
        long = np.resize(ids, min(LONG, manifest.max_context)).tolist()
        cases = {
            f"{len(prose)} tokens": (prose, windows(0, len(prose) - 1, slots)),
            f"at length {len(long)}": (long, [range(max(0, len(long) - LONG_SCORED), len(long))]),
        }
        original = find_source(manifest.source) if checkpoint is None else find(checkpoint, base=base)
        model = source.load_model(original, str(options.dtype), dequantized(original))
        if model.config.get_text_config().vocab_size != manifest.vocab_size:
            raise QsampleError("the checkpoint has another vocabulary than the bundle, so it is not its source")
        expected = {title: _source_logits(model, ids, spans[0].start) for title, (ids, spans) in cases.items()}
        del model

        batch = open_batch(report.backend, bundle, Setup(slots, threads, logits=True, device=device, cache=cache))
        play_probe(batch, manifest)
        for title, (ids, spans) in cases.items():
            stage(title)
            report.checks += _compare(title, batch, bundle, ids, spans, expected.pop(title), limits, report.notes)
        stage("isolation")
        report.checks.append(
            Check("isolation: outputs changed by other slots", _interference(batch, manifest, prose), 0)
        )
    return report


def _token_ids(bundle: Bundle, path: str | None) -> list[int]:
    if TOKENIZER not in bundle.manifest.files:
        if path is not None:
            raise QsampleError("--text needs a tokenizer, and this bundle has none")
        return np.random.default_rng(0).integers(bundle.manifest.num_valid, size=LONG).tolist()
    ids = Tokenizer(bundle).encode(read_text(path or PROSE)[:1_000_000])
    if len(ids) < 2 * SLOTS:
        if path is None:  # a tokenizer that is not made for English
            return np.resize(ids or [0], LONG).tolist()
        raise QsampleError(f"{path} has {len(ids)} tokens; verification needs at least {2 * SLOTS}")
    return ids


@torch.no_grad()
def _source_logits(model: Any, ids: Sequence[int], first: int) -> torch.Tensor:
    """The source model's logits from position `first` on, computed with transformers' own attention and cache."""
    cache, parts = None, []
    cuts = sorted({*range(0, len(ids), 256), first, len(ids)})
    for start, end in itertools.pairwise(cuts):
        with source.quiet():
            output = model(input_ids=torch.tensor([ids[start:end]]), use_cache=True, cache=cache)
        cache = output.cache
        if start >= first:
            parts.append(output.logits[0].float())
    return torch.cat(parts)


def _compare(
    title: str,
    batch: Batch,
    bundle: Bundle,
    ids: Sequence[int],
    spans: list[range],
    expected: torch.Tensor,
    limits: Limits,
    notes: list[str],
) -> list[Check]:
    """Compare the bundle with the `expected` logits, and with the eager sampler's draws under the same seeds."""
    manifest, eager = bundle.manifest, eager_sampler(bundle, batch.slots)
    logits = np.zeros((len(spans), 1, manifest.vocab_size), np.float32)
    eager_steps = forced(eager, manifest, ids, spans, {"logits": logits})

    errors, divergences, top, sampled = [], [], [], []
    for positions, outputs in forced(batch, manifest, ids, spans, {}):
        live = [row for row, at in enumerate(positions) if at >= 0]
        theirs = expected[[positions[row] - spans[0].start for row in live]]
        logits[live, 0] = theirs.numpy()
        sampled += (next(eager_steps)[1]["tokens"][live, 0] == outputs["tokens"][live, 0]).tolist()
        top += (theirs[:, : manifest.num_valid].argmax(-1).numpy() == outputs["top_ids"][live, 0, 0]).tolist()
        wanted = theirs.double().log_softmax(-1)
        if "logits" in outputs:
            found = torch.tensor(outputs["logits"][live, 0]).double().log_softmax(-1)
        else:
            wanted = _with_rest(wanted.gather(1, torch.tensor(outputs["top_ids"][live, 0]).long().clamp(min=0)))
            found = _with_rest(torch.tensor(outputs["top_logprobs"][live, 0]).double())
        errors += (found - wanted)[:, : None if "logits" in outputs else -1].abs().amax(-1).tolist()
        divergences += (wanted.exp() * (wanted - found)).sum(-1).tolist()
    if "logits" not in outputs and not notes:
        notes.append("This back end cannot return logits: error and KL cover the top 20 tokens, with the rest as one.")
    # Over the few positions of the long input, one token is three points of agreement.
    agreement = limits.agreement and round(limits.agreement - (0.1 if len(top) < 100 else 0), 2)
    return [
        Check(f"{title}: largest logit error", float(np.max(errors)), limits.logit_error),
        Check(f"{title}: mean KL from the source", float(np.mean(divergences)), limits.kl),
        Check(f"{title}: top-token agreement", float(np.mean(top)), at_least=agreement),
        Check(f"{title}: sampled-token agreement", float(np.mean(sampled)), at_least=agreement),
    ]


def _with_rest(logprobs: torch.Tensor) -> torch.Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(-1, True)).clamp(min=1e-6).log()], -1)


def _interference(batch: Batch, manifest: Manifest, ids: Sequence[int]) -> int:
    """Run slot 0 twice, with other prompts, settings and admissions around it. Count the steps whose outputs differ."""
    length, rows, runs = max(1, min(8, len(ids) // 2, manifest.max_chunk)), range(min(3, batch.slots)), []
    for variation in (0, 1):
        pending, results = [], []
        for slot in rows:
            admit(batch, slot, length, variation * (slot != 0))
            pending.append(list(ids[:length] if slot == 0 or not variation else ids[-length:]))
        for step in range(min(16, manifest.max_context - length)):
            if variation and step == 4 and len(rows) > 1:
                admit(batch, 1, 1)
            outputs = batch.run(rows, pending)
            pending = [[token] if token >= 0 else [] for token in outputs["tokens"][:, 0].tolist()]
            results.append((pending[0], outputs["token_logprobs"][0, 0].item()))
        runs.append(results)
    return sum(first != second for first, second in zip(*runs, strict=True))
