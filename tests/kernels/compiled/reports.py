"""What the compiler made of a kernel, read from its intermediate code, its PTX and its binary."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

import triton

VECTOR_BYTES = 16  # the widest load that every architecture has

TENSOR_CORE_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma(?=\.mma_async)|tcgen05\.mma)\b")
LOAD = re.compile(r"\bld\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s")
COPY_TO_SHARED = re.compile(r"\bcp\.async\.c[ag]\.shared\.global[^;]*?\],[^;]*?\],\s*(\w+)")
BULK_COPY_TO_SHARED = re.compile(r"\bcp\.async\.bulk[\w.]*\.shared::\w+\.global")
SINGLE_LOAD = re.compile(r"= tt\.load .* : !tt\.ptr<[a-z]+(\d+)>(?: loc|$)", re.MULTILINE)
# A product that no tensor core takes keeps the plain layout.
SCALAR_PRODUCT = re.compile(r"= tt\.dot .*-> tensor<\w+, #blocked\d*>")


@dataclass(frozen=True)
class Report:
    """One compiled variant of a kernel."""

    architecture: int
    model: str
    dtype: str
    kernel: str
    use: str  # what the model was doing when it first needed this variant
    warps: int
    registers: int  # of a thread
    spilled: int  # bytes of a thread
    shared: int  # bytes of a program
    tensor_cores: list[str]  # the kinds of instruction
    scalar_products: int  # how many of its matrix products do without tensor cores
    loads: list[tuple[int, int]]  # (a width in bytes, how many instructions load that much of a tensor)

    def vector_share(self, vector_bytes=VECTOR_BYTES):
        """How much of what those instructions load comes in vectors."""
        in_vectors = sum(width * count for width, count in self.loads if width >= vector_bytes)
        return in_vectors / max(1, sum(width * count for width, count in self.loads))


def measure(compiled):
    """Returns the fields of a report that the compiler decides."""
    ttgir = compiled.asm["ttgir"]
    ptx = compiled.asm["ptx"]
    registers, stack = registers_and_stack(compiled.asm["cubin"])
    return {
        "warps": compiled.metadata.num_warps,
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": tensor_core_instructions(ptx),
        "scalar_products": len(SCALAR_PRODUCT.findall(ttgir)),
        "loads": tensor_loads(ptx, ttgir),
    }


def registers_and_stack(cubin):
    """A thread's stack holds what its registers cannot."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)


def tensor_core_instructions(ptx):
    return sorted(set(TENSOR_CORE_INSTRUCTION.findall(ptx)))


def tensor_loads(ptx, ttgir):
    """Counts the loads from global memory by width, but for those of a single number for the whole program."""
    widths = [int(values or 1) * int(bits) // 8 for values, bits in LOAD.findall(ptx)]
    widths += [int(size, base=0) for size in COPY_TO_SHARED.findall(ptx)]
    widths += [VECTOR_BYTES] * len(BULK_COPY_TO_SHARED.findall(ptx))
    single_widths = [int(bits) // 8 for bits in SINGLE_LOAD.findall(ttgir)]
    return sorted((Counter(widths) - Counter(single_widths)).items(), reverse=True)
