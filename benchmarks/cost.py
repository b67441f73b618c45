"""The kernels, bytes and waits of a compiled GPU program, and a model of their cost on an H100."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from benchmarks.hlo import Computation, Instruction, Module

MICROSECONDS_PER_LAUNCH = 1.7
BYTES_PER_MICROSECOND = 2.85e6
MICROSECONDS_PER_WAIT = 15.0
ASSUMED_TURNS = 3
"""The length of a loop that the data decide."""

_NO_KERNEL = {
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}


class Kernel(NamedTuple):
    """A kernel, and the bytes that one launch of it reads and writes."""

    name: str
    result: str
    nbytes: int

    @property
    def microseconds(self) -> float:
        return MICROSECONDS_PER_LAUNCH + self.nbytes / BYTES_PER_MICROSECOND


@dataclasses.dataclass(frozen=True)
class Count:
    """How often each kernel is launched, and how often the host waits for the device."""

    launches: Counter[Kernel] = dataclasses.field(default_factory=Counter)
    waits: float = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.launches + other.launches, self.waits + other.waits)

    def __mul__(self, times: float) -> "Count":
        launches = Counter({kernel: n * times for kernel, n in self.launches.items()})
        return Count(launches, self.waits * times)

    @property
    def kernels(self) -> float:
        return self.launches.total()

    @property
    def nbytes(self) -> float:
        return sum(n * kernel.nbytes for kernel, n in self.launches.items())

    @property
    def microseconds(self) -> float:
        """The modelled cost."""
        return sum(cost for _, cost in self.dearest()) + self.waits * MICROSECONDS_PER_WAIT

    def dearest(self) -> list[tuple[Kernel, float]]:
        """The kernels with the modelled cost of all their launches, from the highest down."""
        costs = Counter({kernel: n * kernel.microseconds for kernel, n in self.launches.items()})
        return costs.most_common()


def count(module: Module) -> Count:
    """What one call of a module does. Of a conditional, the dearest branch counts."""

    def of_computation(name: str) -> Count:
        computation = module.computations[name]
        return sum((of(x, computation) for x in computation.instructions.values()), Count())

    def of(instruction: Instruction, parent: Computation) -> Count:
        def callees(attribute: str) -> list[Count]:
            return [of_computation(name) for name in instruction.callees(attribute)]

        match instruction.opcode:
            case "while":
                [body], [condition] = callees("body"), callees("condition")
                if instruction.trip_count is not None:
                    return body * instruction.trip_count
                return body * ASSUMED_TURNS + (condition + Count(waits=1)) * (ASSUMED_TURNS + 1)
            case "conditional":
                branches = callees("branch_computations|true_computation|false_computation")
                return max(branches, key=lambda branch: branch.microseconds)
            case "call":
                return callees("to_apply")[0]
            case opcode if opcode in _NO_KERNEL or opcode.endswith("-done"):
                return Count()
            case "fusion" | "fusion-start":
                nbytes = _fused_bytes(module.computations[instruction.callees("calls")[0]])
            case _:
                operands = (parent.instructions[name] for name in instruction.operands)
                nbytes = instruction.nbytes + sum(x.nbytes for x in operands)
        return Count(Counter([Kernel(instruction.name, " ".join(instruction.arrays), nbytes)]))

    return of_computation(module.entry)


def _fused_bytes(fusion: Computation) -> int:
    """Only a fusion's parameters and results pass through memory."""
    parameters = [x for x in fusion.instructions.values() if x.opcode == "parameter"]
    return sum(_bytes_read(x, fusion) for x in parameters) + _bytes_written(fusion.root, fusion)


def _bytes_read(array: Instruction, fusion: Computation) -> int:
    """An array is read at most once: in part by a slice or gather, and not by an update of it."""
    total = 0
    for user in fusion.users(array.name):
        if user.opcode == "bitcast":
            total += _bytes_read(user, fusion)
        elif user.opcode in ("slice", "dynamic-slice", "gather"):
            total += user.nbytes
        elif user.opcode != "dynamic-update-slice" or user.operands[0] != array.name:
            total += array.nbytes
    return min(total, array.nbytes)


def _bytes_written(name: str, fusion: Computation) -> int:
    """An update in place writes only its slice."""
    result = fusion.instructions[name]
    if result.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(operand, fusion) for operand in result.operands)
    if result.opcode == "dynamic-update-slice":
        return fusion.instructions[result.operands[1]].nbytes
    return result.nbytes
