"""A parser for the text of a compiled XLA module."""

import dataclasses
import math
import re

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) .*\{")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<shape>.+?) "
    r"(?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?:, (?P<attributes>.*))?"
)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"\b(?P<type>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dimensions>[\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation."""

    name: str
    shape: str
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def arrays(self) -> list[str]:
        """The arrays of the result, without their layouts."""
        return [array[0] for array in _ARRAY.finditer(self.shape)]

    @property
    def nbytes(self) -> int:
        """The size of the result."""
        return sum(
            math.ceil(int(array["bits"] or 8) / 8)
            * math.prod(int(length) for length in array["dimensions"].split(",") if length)
            for array in _ARRAY.finditer(self.shape)
        )

    @property
    def trip_count(self) -> int | None:
        """The turns of a loop, if the compiler knows them."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[1]) if known else None

    def callees(self, attribute: str) -> list[str]:
        """The computations named by the attributes that match a regular expression."""
        values = re.findall(rf"\b(?:{attribute})=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(" ".join(values))


@dataclasses.dataclass
class Computation:
    """Instructions by name, of which `root` is the result."""

    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""

    def users(self, name: str) -> list[Instruction]:
        """The instructions that take `name` as an operand, once for each time that they do."""
        return [x for x in self.instructions.values() for used in x.operands if used == name]


@dataclasses.dataclass
class Module:
    """Computations by name, of which `entry` is the program."""

    computations: dict[str, Computation] = dataclasses.field(default_factory=dict)
    entry: str = ""


def parse(text: str) -> Module:
    """The module that `jax.jit(fn).lower(...).compile().as_text()` describes."""
    module, computation = Module(), Computation()
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            computation = module.computations[header["name"]] = Computation()
            if header["entry"]:
                module.entry = header["name"]
        elif found := _INSTRUCTION.fullmatch(line):
            name, operands = found["name"], tuple(_NAME.findall(found["operands"]))
            computation.instructions[name] = Instruction(
                name, found["shape"], found["opcode"], operands, found["attributes"] or ""
            )
            if found["root"]:
                computation.root = name
        elif re.match(r"\s+(ROOT )?%", line):
            raise ValueError(f"Cannot read this instruction: {line.strip()}")
    if not module.entry:
        raise ValueError("The text has no ENTRY computation.")
    return module
