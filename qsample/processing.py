"""Which processors a sampler has, and the ports that they add to its graph."""

from dataclasses import dataclass, field, replace

from qsample.params import BUILT_IN, BUILT_IN_PORTS, LOOKING_BACK, VOCAB_AXIS
from qsample.signature import BATCH, Port, Role, Signature

TOKEN_STATE = "token_state"
RECENT = "recent"  # the input by which a processor's own graph gets the latest tokens
PROCESSED = "processed"  # the logits that it returns
WITHOUT_A_CONTEXT = 8192  # the tokens that a sampler remembers if it has no model of qsample's, and the longest window


@dataclass(frozen=True)
class Processing:
    built_in: tuple[str, ...] = ()
    own: tuple[str, ...] = ()  # the classes of the user's processors, in their order
    settings: dict[str, float] = field(default_factory=dict)  # theirs, with the neutral values
    window: int = 0  # the most tokens that one of them sees
    remembered: int = 0  # the length of `token_state`, or 0 if there is none

    def __bool__(self) -> bool:
        return bool(self.built_in or self.own)

    def remembering(self, context: int) -> "Processing":
        """With room for the tokens that its processors read, in a sequence of up to `context`."""
        looks_back = any(name in LOOKING_BACK for name in self.built_in)
        return replace(self, remembered=max(self.window, context * looks_back))

    def with_every_built_in(self, context: int) -> "Processing":
        """As the native kernels have it when they run on their own."""
        return replace(self, built_in=tuple(BUILT_IN)).remembering(context)

    def inputs(self, vocab: int) -> tuple[Port, ...]:
        built_in = [
            Port(each.name, each.dtype, (BATCH, vocab if each.width == VOCAB_AXIS else 1), each.doc, each.neutral)
            for processor in self.built_in
            for each in BUILT_IN_PORTS[processor].values()
        ]
        own = [Port(name, "float32", (BATCH, 1), "A processor's setting.", x) for name, x in self.settings.items()]
        return (*built_in, *own)

    def state(self) -> tuple[Port, ...]:
        doc = "The row's tokens. That of position p is at p modulo the length."
        port = Port(TOKEN_STATE, "int32", (BATCH, self.remembered), doc, 0, f"{TOKEN_STATE}_out", "cpu", Role.HISTORY)
        return (port,) if self.remembered else ()

    def added_to(self, signature: Signature, vocab: int) -> Signature:
        """`signature` with these ports, in place of any that it has of their names."""
        names = {port.name for port in (*self.inputs(vocab), *self.state())}
        inputs = (*(port for port in signature.inputs if port.name not in names), *self.inputs(vocab))
        kept = [port for port in signature.state if port.name not in names]
        state = sorted([*kept, *self.state()], key=lambda port: port.role != Role.HISTORY)
        return replace(signature, inputs=inputs, state=tuple(state))
