"""Run the user's processors on probes: are they pure, do rows stay apart, and does their graph compute the same?"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qsample.backends.onnxruntime.cpu import session_options
from qsample.errors import QsampleError
from qsample.exporter.users_code import Place, explained, running_frame
from qsample.nn.processor import Chain
from qsample.processing import RECENT

if TYPE_CHECKING:
    from qsample.exporter.processors.tracing import Traced

ROWS = 5
TOLERANCE = 1e-4
EXACT_EVERYWHERE = 1 << 24  # the largest integer that OpenVINO and WebGPU compute exactly
FIELD = "processors"
Probe = dict[str, Tensor]


class Findings(NamedTuple):
    trial: dict[str, float]  # settings other than the neutral ones that give sound logits, to check graphs with
    large_integers: str | None  # the place where an integer first passes EXACT_EVERYWHERE


class _Watching(TorchDispatchMode):
    """Notes the first line that makes a large integer, and the first that draws a random number."""

    large: str | None = None
    random: str | None = None

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self.random is None and torch.Tag.nondeterministic_seeded in function.tags:
            self.random = _running_line()
        for each in tree_leaves(result) if self.large is None else ():
            is_integer = isinstance(each, Tensor) and each.dtype in (torch.int32, torch.int64) and each.numel()
            if is_integer and each.double().abs().max() > EXACT_EVERYWHERE:
                self.large = _running_line()
        return result


def _running_line() -> str:
    frame = running_frame()
    return str(Place(frame.f_code.co_filename, frame.f_lineno)) if frame else "in a library"


def check_module(chain: Chain, vocab: int) -> Findings:
    title, watching = " and ".join(chain.names), _Watching()
    trial = {}
    for settings in _usual_settings(chain):
        probe = _probe(chain, vocab, settings)
        with watching:
            result = _run(chain, probe, f"{title} fails")
        if watching.random:
            message = f"{title} draws random numbers, so a seed would not decide the tokens ({watching.random})"
            raise QsampleError(message, field=FIELD)
        if (result.amax(-1).abs() < 1e30).all():
            trial = settings
        elif settings == chain.settings:
            raise QsampleError(
                f"{title} gives NaN or +inf, or forbids every token, with its neutral settings", field=FIELD
            )
        if not _agree(_run(chain, probe, f"{title} fails"), result, 0):
            message = f"{title} gives another result each time that it is called. It must keep no state of its own."
            raise QsampleError(message, field=FIELD)
        if _differs(chain, vocab, settings, lambda probe: _row_by_row(chain, probe)):
            raise QsampleError(
                f"{title} lets the rows of a batch affect each other, so one request would change another's tokens. "
                "Every sum, maximum and the like must be along dim=-1, and a setting has a value for each row.",
                field=FIELD,
            )
    for name in chain.settings:  # an error in a graph would end every request of its batch
        for value in (0, -1, 1e9, -1e9):
            what = f"{title} must take any number for a setting, so clamp it. With {name}={value:g} it fails"
            _run(chain, _probe(chain, vocab, {**trial, name: value}), what)
    return Findings(trial, watching.large)


def check_graph(traced: "Traced", vocab: int) -> None:
    chain, title = traced.chain, " and ".join(traced.names)
    with explained(f"ONNX Runtime cannot run the graph of {title}", FIELD):
        content = ir.to_proto(traced.model).SerializeToString()
        session = ort.InferenceSession(content, session_options(1), ["CPUExecutionProvider"])

    def run(probe: Probe) -> Tensor:
        with explained(f"the graph of {title} fails", FIELD):
            return torch.from_numpy(session.run(None, {name: each.numpy() for name, each in probe.items()})[0])

    for settings in _usual_settings(chain):
        if any(_differs(chain, vocab, settings, way) for way in (run, lambda probe: _row_by_row(run, probe))):
            raise QsampleError(
                f"the graph of {title} does not compute what the module does with {settings}", field=FIELD
            )


def _usual_settings(chain: Chain) -> Iterator[dict[str, float]]:
    """The neutral settings, then each one moved alone, and then all of them. Nothing says what their ranges are."""
    neutral = dict(chain.settings)
    yield neutral
    for step in (0.25, 2.0) if neutral else ():
        if len(neutral) > 1:
            yield from ({**neutral, name: value + step} for name, value in neutral.items())
        yield {name: value + step for name, value in neutral.items()}


def _probe(chain: Chain, vocab: int, settings: dict[str, float], seed: int = 0) -> Probe:
    """Rows that differ in every argument. Their tokens have just begun, repeat, or lie at the vocabulary's ends."""
    generator, width = torch.Generator().manual_seed(seed), max(chain.window, 1)
    logits = torch.randn(ROWS, vocab, generator=generator) * torch.linspace(1, 4, ROWS)[:, None]
    recent = torch.randint(vocab, (ROWS, width), generator=generator, dtype=torch.int32)
    recent[0, :-1], recent[1], recent[2, -1], recent[2, : width // 2] = -1, vocab - 1, 0, -1
    recent[3] = recent[3, torch.arange(width) % 2]
    columns = {name: torch.full((ROWS, 1), float(value)) for name, value in settings.items()}
    for name, column in columns.items():
        column[2] = chain.settings[name]
    return {"logits": logits + torch.arange(ROWS)[:, None], RECENT: recent, **columns}


@torch.no_grad()
def _run(chain: Chain, probe: Probe, what: str) -> Tensor:
    with explained(what, FIELD):
        return chain(**probe)


def _row_by_row(run: Callable[..., Tensor], probe: Probe) -> Tensor:
    rows = ({name: each[row : row + 1] for name, each in probe.items()} for row in range(ROWS))
    if isinstance(run, Chain):
        return torch.cat([_run(run, row, f"{' and '.join(run.names)} fails on a batch of one row") for row in rows])
    return torch.cat([run(row) for row in rows])


def _differs(chain: Chain, vocab: int, settings: dict[str, float], other: Callable[[Probe], Tensor]) -> bool:
    """Whether `other` disagrees with the module on two probes. Rounding may tip one logit over a threshold in one."""
    probes = (_probe(chain, vocab, settings, seed) for seed in range(2))
    return not any(_agree(other(probe), _run(chain, probe, "a processor fails"), TOLERANCE) for probe in probes)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, tolerance, tolerance, equal_nan=True)
