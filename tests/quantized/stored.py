"""The checkpoints in `written/`, copies of them with changes, and their comparison with their makers' logits."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from qsample.backends import Setup
from qsample.exporter import source
from qsample.exporter.checkpoints.keeping import Keeper
from qsample.exporter.checkpoints.schemes import open_weights
from qsample.exporter.quantize.model import quantize
from qsample.options import read_options
from qsample.runtime.batch import Batch
from qsample.store.checkpoint import find
from tests.quantized.write_checkpoints import IDS, WRITTEN


def divergence(name, logits):
    """The mean KL divergence of `logits` from those of the tool that wrote a checkpoint."""
    expected = torch.from_numpy(np.load(WRITTEN / name / "logits.npy")).double().log_softmax(-1)
    return float((expected.exp() * (expected - torch.as_tensor(logits).double().log_softmax(-1))).sum(-1).mean())


def logits_of(model):
    return model(torch.tensor([IDS])).logits[0]


def loaded(path):
    return source.load_model(find(path), "float32")


def converted(checkpoint, **options):
    """What an export does before it traces: the model, its quantized matrices, and the manifest's `weights`."""
    stored, options = open_weights(checkpoint), read_options(options | {"dtype": "float32"})
    model, keeper = source.load_model(checkpoint, "float32", stored), Keeper(stored, options, bool(checkpoint.adapter))
    table = quantize(model, options, None, keeper.keep)
    return model, table, keeper.report(table)


def changed(name, folder, tensors=lambda tensors: tensors, **settings):
    """A copy of a safetensors checkpoint, with other tensors or other settings in its quantization_config."""
    folder = Path(shutil.copytree(WRITTEN / name, folder))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    edited = tensors(load_file(WRITTEN / name / "model.safetensors"))
    save_file({key: x.contiguous() for key, x in edited.items()}, folder / "model.safetensors")
    return folder


def rewritten(name, path, metadata=(), added=(), **splitting):
    """A copy of a GGUF file by the gguf package, with more metadata or tensors. A value of None drops its key."""
    reader, metadata = gguf.GGUFReader(WRITTEN / name / "model.gguf"), dict(metadata)
    architecture = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in metadata:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for key, array in dict(added).items():
        writer.add_tensor(key, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_bundle(bundle, backend):
    """A bundle's logits after each of `IDS`."""
    batch = Batch(backend, bundle, Setup(1, 1, logits=True))
    return np.stack([batch.run(range(1), [[token]])["logits"][0, 0].copy() for token in IDS])
