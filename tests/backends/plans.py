"""Parse graphs and build plans with the real TensorRT-RTX, which needs no GPU for either."""

import json
import shutil
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from qsample.backends.tensorrt import plan, plan_builder
from qsample.backends.tensorrt.plan_profiles import profiles
from qsample.bundle import Bundle
from qsample.cli import main

SLOTS = 16


@contextmanager
def first_profile_only():
    """Build in this process, and only for prefill, since each further profile takes as long again."""

    def build(trt, bundle, name, target, slots, progress, *capabilities):
        plan_builder.build(bundle, name, target, slots, False, capabilities)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_run_builder", build)
        patch.setattr(plan_builder, "profiles", lambda *given: profiles(*given)[:1])
        yield


def compile_(folder, *flags):
    return CliRunner().invoke(main, ["compile", "--model", str(folder), *flags], catch_exceptions=False)


def compiled(source, tmp_path, *flags):
    """Copy a bundle and compile the copy. Returns its folder, and the plans that the command printed."""
    folder = shutil.copytree(source, tmp_path / "bundle")
    result = compile_(folder, *flags)
    assert result.exit_code == 0, result.stderr
    for rank in Bundle(folder).ranks:
        assert (rank.path / "model.plan").stat().st_size > 100_000
        assert json.loads((rank.path / "model.plan.json").read_text())["library"].startswith("tensorrt")
    return folder, result.stdout.split()


def source_graphs(folder):
    """The graphs that `compile` builds plans from, by purpose."""
    return plan.source_graphs(plan.import_tensorrt(), Bundle(folder))


def build_step(folder, target):
    """Build the step's plan alone. The dense and scoring graphs are much the same for every model."""
    plan_builder.build(Bundle(folder), source_graphs(folder)["step"].name, target, SLOTS, False, [])
    assert target.stat().st_size > 100_000


def parsed_layers(path):
    """The types of the layers that TensorRT's parser makes of a graph. It raises if the parser refuses one."""
    trt = plan.import_tensorrt()
    logger = plan.make_logger(trt)
    builder = trt.Builder(logger)
    network, _parser = plan_builder._parse(trt, builder, logger, path)
    return [layer.type.name for layer in network]
