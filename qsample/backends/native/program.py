"""A bundle's program on the CPU kernels, with no runtime around them. Steps are flat, and caches are pages."""

import os
from collections.abc import Sequence
from functools import cache

import numpy as np
import psutil

from qsample import kernels
from qsample.backends import Arrays, Setup, Step, forks, pages, programs
from qsample.backends.adapters import ADAPTER, Adapter, by_operation
from qsample.backends.host import free_addresses, free_memory, untouched
from qsample.backends.native.page_memory import PageMemory
from qsample.backends.native.sampler import OwnProcessors, open_sampler
from qsample.backends.page_layout import PageLayout
from qsample.backends.state import FLAT_IDS, RUNS, SIZES, PagedBackend
from qsample.bundle import Bundle, Manifest
from qsample.bundle.layout import Layout, row_shape
from qsample.bundle.program import Program, Settings, read_program
from qsample.kernels.host import Array, FlatStep, Host, Run, Use
from qsample.limits import TOP_LOGPROBS
from qsample.processing import PROCESSED, TOKEN_STATE
from qsample.signature import BY_TOKEN, TARGET_IDS, scorer_signature

SPIN_MICROSECONDS = 2000  # longer than the engine takes between two steps


def thread_count(asked: int | None) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, asked or psutil.cpu_count(logical=False) or allowed)


class ProgramBackend(PagedBackend):
    can_score = survives_fork = True

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        kernels.instruction_set()
        manifest = bundle.manifest
        chosen = setup.cache.fitted(manifest, is_paged=True)
        program, constants = read_program(bundle)
        self.returns_logits = setup.logits
        self._given = {name: Array(Use.CONSTANT, array) for name, array in constants.items()}
        self._host = Host(thread_count(setup.threads), 0 if setup.shares_cores else SPIN_MICROSECONDS)
        forks.finalize(self, self._host.close)
        self.processing = processing = manifest.processing.with_every_built_in(int(chosen.max_context or 0))
        with programs.fitting(bundle):
            self._allocate_rows(programs.layouts(manifest, processing), setup)
            self._own = OwnProcessors(bundle, self.state[TOKEN_STATE]) if processing.own else None
            layout = PageLayout(program.operations, len(program.inputs), str(chosen.kv_cache))
            memory = PageMemory(layout)
            adapters = list(setup.adapters.values())
            weights = [*constants.values(), *(each for own in adapters for lora in own.values() for each in lora)]
            self._allocate_pages(memory, setup._replace(cache=chosen), sum(each.nbytes for each in weights))
            self._open_chain(program, layout, memory, adapters)
            self._open_sampler(program, manifest, setup.slots)

    def _allocate_rows(self, layouts: tuple[Layout, Layout], setup: Setup) -> None:
        """Allocate the state that has a row for each slot."""
        self._rows, self.layout = layouts
        if not setup.low_memory:
            self._rows.check_fits(setup.slots, free_memory(), "host")
        self.state = {port.name: untouched(port, setup.slots) for port in self._rows.ports}
        self._given |= {name: Array(Use.STATE, array) for name, array in self.state.items()}

    def _allocate_pages(self, memory: PageMemory, setup: Setup, weight_bytes: int) -> None:
        context = int(setup.cache.max_context or 0)
        free, spoken_for = free_memory(), weight_bytes + setup.slots * self._rows.slot_bytes
        free = min(free, free_addresses() // len(memory.groups))  # each group reserves addresses for the whole pool
        budget = programs.cache_bytes(setup, max(free - spoken_for, free // 8))
        self.pool = pages.Pool(memory.groups, setup.slots, context, budget, memory)
        programs.check_room(self.pool)
        memory.allocate(pages.capacities(memory.groups, setup.slots, context, budget))

    def _open_chain(
        self, program: Program, layout: PageLayout, memory: PageMemory, adapters: Sequence[Adapter]
    ) -> None:
        """The pages and their tables take the places of the graph's caches, which a program does not read."""
        inputs = [self._array(each.name) for each in program.inputs]
        spare = [at for at, each in enumerate(program.inputs) if each.name.startswith(("key_cache", "value_cache"))]
        for group, (array, table) in enumerate(zip(memory.arrays, self.pool.tables, strict=True)):
            inputs[spare[2 * group]], inputs[spare[2 * group + 1]] = Array(Use.STATE, array), Array(Use.INPUT, table)
        settings: Settings = {"steps": len(program.operations)}
        for at, own in enumerate(program.operations):
            if place := layout.places.get(at):
                own = own | {"pages": spare[2 * place.group], "table": spare[2 * place.group + 1]}
                own |= {"first_block": place.first_block, "cache_type": layout.cache_type}
            settings |= {f"{at}.{name}": value for name, value in own.items()}
        self._made = {name: Array(Use.GROWS) for name in program.outputs}
        self._given["logits"] = self._made["logits"]
        if adapters:
            settings |= {"adapters": len(adapters), ADAPTER: len(inputs)}
            inputs.append(self._array(ADAPTER))
        first = len(inputs)
        for at, loras in by_operation(adapters).items():
            for index, lora in loras.items():
                settings |= {f"{at}.lora_{name}.{index}": place for place, name in enumerate(lora._fields, len(inputs))}
                inputs += [Array(Use.CONSTANT, array) for array in lora]
        self._chain = self._host.open("Chain", settings, inputs, [*self._made.values(), Array(Use.GROWS)])
        for copied in inputs[first:]:
            copied.let_go()

    def _open_sampler(self, program: Program, manifest: Manifest, slots: int) -> None:
        """Open the sampler, and the scorer beside it."""
        self.outputs = programs.sampled_ports(manifest)
        self._sampled = {port.name: np.zeros((slots, *row_shape(port)), port.dtype) for port in self.outputs}
        made = {name: Array(Use.OUTPUT, array) for name, array in self._sampled.items()}
        usual = [each.name for each in program.sampler_inputs]
        self._sampler = open_sampler(self._host, program.sampler, usual, self._array, made, bool(self._own))

        self._scores = {port: Array(Use.OUTPUT) for port in scorer_signature(manifest.vocab_size).outputs}
        inputs = [self._made["logits"], self._array(TARGET_IDS)]
        self._scorer = self._host.open("Scorer", program.sampler, inputs, list(self._scores.values()))

    def _array(self, name: str) -> Array:
        return self._given.setdefault(name, Array(Use.INPUT))

    def bind(self, rows: range, inputs: Arrays) -> Step:
        self._inputs = inputs
        for name, array in inputs.items():
            self._array(name).point_at(array)
        flat = FlatStep(inputs[RUNS].ctypes.data, inputs[FLAT_IDS].ctypes.data, 0, len(rows), 1, 0, 1, 0)
        sizes = memoryview(inputs[SIZES])  # type: ignore[arg-type]
        sampled = cache(lambda runs: {name: array[:runs] for name, array in self._sampled.items()})
        grown = [name for name in self._made if name != "logits" or self.returns_logits]

        def step(moving: Arrays) -> Arrays:
            flat.run_count, flat.tokens, flat.picked = sizes
            for name in moving.keys() & BY_TOKEN:
                self._array(name).point_at(moving[name][None])
            self.run_kernels(flat)
            outputs = sampled(sizes[0])
            if grown:
                outputs = outputs | {name: self._made[name].grown() for name in grown}
            return outputs | self._score(flat, moving[TARGET_IDS]) if TARGET_IDS in moving else outputs

        return step

    def run_kernels(self, step: FlatStep) -> None:
        self._host.run(self._chain, step)
        if self._own and step.picked:
            runs = [Run(*each) for each in self._inputs[RUNS].reshape(-1, len(Run._fields))[: step.run_count].tolist()]
            processed = self._own.run(self._made["logits"].grown(), runs, self._inputs[FLAT_IDS], self._inputs)
            self._array(PROCESSED).point_at(processed[None])
        self._host.run(self._sampler, step)

    def _score(self, step: FlatStep, targets: np.ndarray) -> dict[str, np.ndarray]:
        self._array(TARGET_IDS).point_at(targets[None])
        outputs = {}
        for port, array in self._scores.items():
            outputs[port.name] = np.zeros((len(targets), TOP_LOGPROBS)[: len(port.shape) - 1], port.dtype)
            array.point_at(outputs[port.name])
        self._host.run(self._scorer, step)
        return outputs

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            self.pool.share(source, target, length)
            for name, array in self.state.items():
                live = slice(length if name == TOKEN_STATE else None)
                array[target, live] = array[source, live]

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        for port, row in zip(self.layout.history, history, strict=True):
            self.state[port.name][slot, : len(row)] = row

    def clear(self, slot: int) -> None:
        """The kernels read nothing past a slot's live length, and begin the rest of its state afresh."""
        self.pool.release(slot)
