"""Matrix products and mixtures of experts: which kernel takes them, and what else it does on the way."""

from typing import NamedTuple

from qsample.backends.native_cuda.launches import WARP, Argument, Buffer, Call, Constant, Launch, Member, divide_up
from qsample.backends.native_cuda.rows import BY_ROW, parts_of
from qsample.backends.native_cuda.schedule import Operation, Schedule, Value, same_rows
from qsample.backends.native_cuda.step import FEW
from qsample.backends.native_cuda.weights import Matrix

TILE = 16  # rows of a matrix
MANY = 32  # tokens of one block, in a prompt
SHARED_BYTES = 47 << 10  # what a kernel may declare on every GPU, less some for alignment
FULL_GRID = 1024  # tiles that keep the largest GPU busy
ONE_WAVE = 400  # tiles that it works on at once
_PLAIN = {"parts": 1, "has_experts": False, "choices_a_row": 1, "rounds": False, "has_norm": False, "shrunk_width": 0}
SHARE_BYTES = 4 * (2 + FEW)


class Tiling(NamedTuple):
    """How one of the kernels divides a product."""

    function: str
    tokens: int  # of one block
    warps: int
    depth: int  # how far it goes along the rows at once: blocks for each warp, or columns of floats
    tiles: int = 1  # of one block

    @classmethod
    def of(cls, matrix: Matrix, tokens: int) -> "Tiling":
        few = 1 if tokens == 1 else FEW
        if not matrix.bits:
            taken, stretch = (MANY, 128) if tokens > MANY else (few, 256)
            return cls("multiply_floats", taken, 4, min(stretch, divide_up(matrix.columns, 4) * 4))
        if tokens > MANY or (tokens > FEW and matrix.rows >= FULL_GRID * TILE):
            return cls("multiply_many", min(MANY, divide_up(tokens, 2 * FEW) * 2 * FEW), 4, 1, tiles=4)
        blocks = matrix.columns // matrix.block
        each = min(divide_up(blocks, 8), 8, 512 // matrix.block)
        return cls("multiply_few", few, max(2, min(8, divide_up(blocks, each))), each)

    def can_round(self, matrix: Matrix, has_norm: bool) -> bool:
        """Whether each block should round x for itself. That saves a launch, and repeats the work for every tile."""
        if self.function != "multiply_few" or (has_norm and self.tokens > 1):
            return False
        of_rounds = 4 * (self.warps * self.depth + 1) * (TILE + (TILE + 1) * self.tokens)
        shared = of_rounds + self.tokens * rounded_bytes(matrix) + 4 * matrix.columns * has_norm
        return shared <= SHARED_BYTES and matrix.rows * self.tokens <= (ONE_WAVE if has_norm else FULL_GRID) * TILE


def rounded_bytes(matrix: Matrix) -> int:
    return divide_up(matrix.columns + 4 * matrix.columns // matrix.block, 16) * 16


def linear(
    schedule: Schedule, operation: Operation, norm: Operation | None = None, added: Value | None = None
) -> Value:
    """`norm` is a plain RMSNorm that makes x, and that nothing else reads. `added` goes onto the result."""
    matrix, parts = schedule.matrix(operation), parts_of(operation)
    x = schedule.value((norm or operation)["x"])
    tokens, updates = schedule.capacity(same_rows(x, added)) * parts, schedule.updates(operation)
    if norm and updates:  # they read x too
        x, norm = BY_ROW["norm"](schedule, norm), None
    shrunk = updates and schedule.shrunk(updates, x, matrix.columns)
    tiling = Tiling.of(matrix, tokens)
    has_launch = schedule.joinable(x.rows, x.made_in) is not None  # which can round x at no cost
    rounds = not has_launch and tiling.can_round(matrix, norm is not None)
    if norm and not rounds:
        x, norm = BY_ROW["norm"](schedule, norm), None
    if matrix.bits and not rounds:
        x = _rounded(schedule, matrix, x)
    constants: dict[str, Constant] = {"parts": parts, "rounds": rounds, "has_norm": norm is not None}
    constants["epsilon"] = float((norm or {}).get("epsilon", 0))
    arguments: dict[str, Argument] = {"bias": schedule.vector(operation.get("bias"))}
    arguments |= {"norm": schedule.vector(norm and norm["weight"]), "x": x.buffer, "added": added and added.buffer}
    if updates and shrunk:
        constants["shrunk_width"] = shrunk.width
        arguments |= {"loras": updates.loras, "shrunk": shrunk.buffer}
    product = _Product(matrix, tiling, operation, x.rows, parts, divide_up(tokens, tiling.tokens))
    return product.launch(schedule, constants, {"rows": schedule.count_of(x.rows)}, arguments)


def experts(schedule: Schedule, operation: Operation) -> Value:
    count = int(operation.get("experts", 1))
    matrix = schedule.matrix(operation, tuple(f".{expert}" for expert in range(count)))
    x, choices = schedule.value(operation["x"]), schedule.value(operation["choices"])
    rows, each, parts = same_rows(x, choices), choices.width, x.width // matrix.columns
    if matrix.bits:
        x = _rounded(schedule, matrix, x)
    most = schedule.capacity(x.rows and choices.rows) * each
    shares = Buffer.scratch(SHARE_BYTES, min(most, most // FEW + count))
    sharing: dict[str, Argument] = {"rows": schedule.count_of(rows), "choices": choices.buffer}
    sharing |= {"shares": shares, "room": shares.rows}
    schedule.add(Launch([Call("share_out", {"experts": count, "each": each}, sharing)], (1, 1), 128))

    constants: dict[str, Constant] = {"has_experts": True, "choices_a_row": each // parts}
    product = _Product(matrix, Tiling.of(matrix, FEW), operation, rows, each, shares.rows)
    products = product.launch(schedule, constants, {"shares": shares}, {"x": x.buffer})
    if "weights" not in operation:
        return products
    operands, width = {"x": products, "other": schedule.value(operation["weights"])}, products.width // each
    return schedule.by_row("collect", {"width": width, "each": each}, operands, width, spreads=True)


def _rounded(schedule: Schedule, matrix: Matrix, x: Value) -> Value:
    parts = x.width // matrix.columns
    constants = {"parts": parts, "columns": matrix.columns, "block": matrix.block, "bits": matrix.bits}
    return schedule.by_row("quantize", constants, {"x": x}, parts * rounded_bytes(matrix) // 4)


class _Product(NamedTuple):
    matrix: Matrix
    tiling: Tiling
    operation: Operation
    rows: str | None
    parts: int  # of each row of the result
    groups: int  # of tokens

    def launch(
        self,
        schedule: Schedule,
        constants: dict[str, Constant],
        tokens: dict[str, Argument],
        operands: dict[str, Argument],
    ) -> Value:
        matrix, tiling, gate = self.matrix, self.tiling, self.operation.get("gate", "none")
        result = schedule.next_result(self.parts * (matrix.rows if gate == "none" else matrix.rows // 2), self.rows)
        constants = {**matrix.constants, "gate": Member("Gate", gate), **_PLAIN} | constants
        constants |= {"tokens": tiling.tokens, "warps": tiling.warps, "depth": tiling.depth}
        arguments = {**tokens, **matrix.buffers, **operands, "out": result.buffer}
        blocks = divide_up(matrix.rows, TILE * tiling.tiles) * self.groups
        schedule.add(Launch([Call(tiling.function, constants, arguments)], (blocks, 1), tiling.warps * WARP))
        return result
