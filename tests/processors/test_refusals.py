"""A processor that cannot be exported faithfully is refused, with the line at fault."""

import pytest
import torch
from click.testing import CliRunner

from qsample import LogitsSampler, QsampleError, SamplingParams, export_sampler
from qsample.cli import main
from qsample.nn import Sampler

SOURCE = """\
import torch
from qsample.nn import LogitsProcessor

class Mine(LogitsProcessor):
    settings, window, calls = {{"amount": 0.0}}, 2, 0

    def forward(self, logits, recent, amount):
        {}
        return logits
"""
AT_THE_LINE = r".*mine\.py, line 8"
BODIES = {
    "logits = logits if amount.sum() > 9 else logits - amount": "torch.where" + AT_THE_LINE,
    "logits = torch.special.bessel_j0(logits)": "ONNX has no operator for bessel_j0" + AT_THE_LINE,
    "logits = torch.stack([row + 1 for row in logits])": "its code froze" + AT_THE_LINE,
    "logits = logits + torch.rand_like(logits)": "draws random numbers" + AT_THE_LINE,
    "logits = logits.scatter(1, recent, 0.0)": "index -1 is out of bounds" + AT_THE_LINE,
    "logits = torch.where(amount < 0, logits - logits.max(), logits)": "rows of a batch affect each other",
    "logits = logits - logits.max()": "rows of a batch affect each other",
    "logits = logits + amount[0] * logits": "rows of a batch affect each other",
    "self.calls += 1; logits = logits * self.calls": "must keep no state",
    "logits = logits[:, 1:]": r"must return torch.float32 \[5, 50\], and not torch.float32 \[5, 49\]",
    "logits = logits / amount": "NaN or \\+inf",
    "logits = logits + amount * torch.compiler.is_exporting()": "does not compute what the module does",
    "logits = (": "cannot run" + AT_THE_LINE,
}


def written(folder, body, source=SOURCE):
    (folder / "mine.py").write_text(source.format(body))
    return f"{folder / 'mine.py'}:Mine"


@pytest.mark.filterwarnings("ignore:Mine changed no logit")
@pytest.mark.parametrize("body", BODIES)
def test_a_faulty_processor_is_refused(tmp_path, body):
    with pytest.raises(QsampleError, match=BODIES[body]):
        export_sampler(50, tmp_path / "bundle", processors=[written(tmp_path, body)])
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}}, 2, 0", "}}, 0, 0", "reads `recent`, but its window is 0" + AT_THE_LINE),
        ("logits, recent, amount", "logits, amount", r"must define forward\(self, logits, recent, amount\)"),
        ("logits, recent, amount", "input_ids, logits, amount", "must define forward"),
        ("\n\n    def", "\n    def __init__(self): pass\n    def", r"must begin with super\(\)"),
    ],
)
def test_a_slip_in_the_class_is_explained(tmp_path, old, new, message):
    name = written(tmp_path, "logits = logits - amount * recent.sum(1, keepdim=True)", SOURCE.replace(old, new))
    with pytest.raises(QsampleError, match=message):
        export_sampler(50, tmp_path / "bundle", processors=[name])


def test_a_setting_that_breaks_an_operator_fails_only_its_request(tmp_path):
    """The setting has the name of an operation, too."""
    body = "logits = logits.gather(1, torch.arange(50) % (clone + 50).long()).clone(); logits[:, []] = 0"
    name = written(tmp_path, body, SOURCE.replace("amount", "clone"))
    folder = export_sampler(50, tmp_path / "bundle", processors=[name], target="onnxruntime")
    for backend in ("onnxruntime", "native"):
        sampler = LogitsSampler(folder, slots=3, backend=backend)
        for slot, value in enumerate((-49.5, 0, -1e9)):  # a divisor of 0, nothing amiss, and an index below the row
            sampler.admit(slot, SamplingParams(temperature=0, extra={"clone": value}))
        assert sampler.step(torch.arange(50.0).expand(3, -1)).tolist() == [-1, 49, -1]


def test_integers_that_a_runtime_would_round_are_refused(tmp_path):
    name = written(tmp_path, "logits = logits + amount * ((recent[:, :1] * 15485863 + torch.arange(50)) % 7)")
    with pytest.raises(QsampleError, match=r"openvino computes integers exactly only up to 2\*\*24" + AT_THE_LINE):
        export_sampler(50, tmp_path / "bundle", processors=[name], target="openvino")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dyr", "did you mean 'dry'"),
        ("xtc_probability", "is a parameter of the processor xtc"),
        ("mine.py", "as in mine.py:MyProcessor"),
        ("other.py:Mine", "there is no file other.py"),
        ("mine.py:Mien", "has no Mien. Its processors: Mine."),
        ("mine.py:torch", "must be a qsample.nn.LogitsProcessor"),
        ("mine.py:Mine", "has the setting top_k, and qsample uses that name itself"),
    ],
)
def test_the_command_says_what_is_wrong_with_a_name(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, "pass", SOURCE.replace("amount", "top_k"))
    result = CliRunner().invoke(main, ["export-sampler", "--vocab-size", "50", "-o", "out", "--processor", name])
    assert result.exit_code and message in result.output and "Traceback" not in result.output


def test_torchs_own_export_is_told_what_to_call():
    sampler = Sampler(200)
    inputs = {
        port.name: torch.zeros([1 if isinstance(size, str) else size for size in port.shape]).to(
            getattr(torch, port.dtype)
        )
        for port in sampler.signature.graph_inputs
    }
    with pytest.raises(QsampleError, match=r"qsample\.attach"):
        torch.export.export(sampler, (inputs,), strict=False)
