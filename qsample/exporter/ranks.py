"""Write a split model's ranks, each as a bundle of its own within the model's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qsample.bundle import RANK, Bundle, Generation, Manifest, write_manifest
from qsample.exporter import graphs
from qsample.exporter.quantize.model import Table
from qsample.exporter.shards import shard_of
from qsample.exporter.stages import cut_stage, first_layers, marking_stages
from qsample.exporter.trace import trace_decoder
from qsample.nn import Sampler, SamplingLM
from qsample.signature import stage_signature


def write_ranks(folder: Path, whole: Manifest, model: Any, sampler: Sampler, quantized: Table) -> Manifest:
    """Write every rank's bundle, and return the manifest `whole` with their fingerprints."""
    options, fingerprints = whole.options, {}
    stages, shards = options.pipeline_parallel, options.tensor_parallel
    firsts, width = first_layers(model, stages), model.config.hidden_size
    for shard in range(shards):
        with shard_of(model, quantized, shard, shards) as own, marking_stages(model, firsts):
            lm = SamplingLM(
                model, sampler, max_context=whole.max_context, hidden_states=whole.signature.has_hidden_states
            )
            decoder = graphs.prepare(trace_decoder(lm, options.opset), own)
        for stage in range(stages):
            part, rank = cut_stage(decoder, stage), stage * shards + shard
            kept = {str(value.name) for value in part.graph.outputs}
            kept |= {str(value.name) for value in part.graph.inputs if value.uses()}
            kept |= {"input_ids", "start_position", "num_tokens"}  # which a target's passes may come to read
            if stage == stages - 1:
                kept |= {port.name for port in (*sampler.signature.graph_inputs, *sampler.signature.outputs)}
            signature = stage_signature(lm.signature, kept, width)
            manifest = replace(whole, kind=RANK, source=None, generation=Generation())
            manifest = replace(manifest, signature=graphs.standard_signature(signature, options))
            (place := folder / f"{RANK}{rank}").mkdir()
            write_manifest(place, graphs.write_graphs(place, manifest, part, sampler, signature))
            fingerprints[rank] = Bundle(place).manifest.fingerprint
    return replace(whole, ranks=tuple(fingerprints[rank] for rank in range(options.ranks)))
