"""Run the user's processors on probes: are they pure, do rows stay apart, and does their graph compute the same?"""

import warnings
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
STEPS = (-2.0, -0.75, -0.25, 0.25, 0.75, 2.0)  # from a neutral value
TOLERANCE = 1e-4
EXACT_EVERYWHERE = 1 << 24  # the largest integer that OpenVINO and WebGPU compute exactly
FIELD = "processors"
Probe = dict[str, Tensor]


class Findings(NamedTuple):
    settings: list[dict[str, float]]  # those that it was probed with
    trial: dict[str, float]  # some that change the logits and leave them sound, to check each target's graph with
    large_integers: str | None  # the place where an integer first passes EXACT_EVERYWHERE


class _Watching(TorchDispatchMode):
    """Refuses a line that draws a random number or reads an empty window, and notes the first large integer."""

    large: str | None = None

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise ValueError("it draws random numbers, so a seed would not decide the tokens")
        if any(each.shape == (ROWS, 0) for each in _integers(args)) and running_frame():
            raise ValueError("it reads `recent`, but its window is 0. Set `window` to how many tokens it needs")
        result = function(*args, **kwargs or {})
        for each in _integers(result) if self.large is None else ():
            if each.numel() and each.double().abs().max() > EXACT_EVERYWHERE and (frame := running_frame()):
                self.large = str(Place(frame.f_code.co_filename, frame.f_lineno))
        return result


def _integers(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.dtype in (torch.int32, torch.int64)]


def check_module(chain: Chain, vocab: int) -> Findings:
    title, watching, failing = " and ".join(chain.names), _Watching(), f"{' and '.join(chain.names)} fails"
    probed, trial = [], None
    for settings in _nearby_settings(chain):
        probe, is_neutral = _probe(chain, vocab, settings), settings == chain.settings
        try:
            with watching:
                result = _run(chain, probe, failing)
        except QsampleError:
            if is_neutral:
                raise
            continue  # a value that it was not made for, which would fail only the request that gave it
        is_sound = (result.amax(-1).abs() < 1e30).all()
        if not is_sound and not is_neutral:
            continue
        if not is_sound:
            message = f"{title} gives NaN or +inf, or forbids every token, with its neutral settings"
            raise QsampleError(message, field=FIELD)
        if not _agree(_run(chain, probe, failing), result, 0):
            message = f"{title} gives another result each time that it is called. It must keep no state of its own."
            raise QsampleError(message, field=FIELD)
        if _differs(chain, vocab, settings, lambda probe: _row_by_row(chain, probe)):
            raise QsampleError(
                f"{title} lets the rows of a batch affect each other, so one request would change another's tokens. "
                "Every sum, maximum and the like must be along dim=-1, and a setting has a value for each row.",
                field=FIELD,
            )
        probed.append(settings)
        trial = settings if not torch.equal(result, probe["logits"]) else trial
    if trial is None:
        warnings.warn(f"{title} changed no logit in any probe, so the export cannot check what it does", stacklevel=2)
    return Findings(probed, trial or {}, watching.large)


def check_graph(traced: "Traced", vocab: int) -> None:
    chain, title = traced.chain, " and ".join(traced.names)
    with explained(f"ONNX Runtime cannot run the graph of {title}", FIELD):
        content = ir.to_proto(traced.model).SerializeToString()
        session = ort.InferenceSession(content, session_options(1), ["CPUExecutionProvider"])

    def run(probe: Probe) -> Tensor:
        with explained(f"the graph of {title} fails", FIELD):
            return torch.from_numpy(session.run(None, {name: each.numpy() for name, each in probe.items()})[0])

    for settings in traced.findings.settings:
        if any(_differs(chain, vocab, settings, way) for way in (run, lambda probe: _row_by_row(run, probe))):
            message = f"the graph of {title} does not compute what the module does with {settings}"
            raise QsampleError(message, field=FIELD)


def _nearby_settings(chain: Chain) -> Iterator[dict[str, float]]:
    """The neutral settings, and each step from them, alone and together. Nothing says what their ranges are."""
    neutral = dict(chain.settings)
    yield neutral
    for step in STEPS if neutral else ():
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
