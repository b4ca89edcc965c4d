"""What the launches of all the kernels share."""

from typing import Any, Protocol

from torch import Tensor

from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.sizes import next_power_of_two

ENOUGH_PROGRAMS = 512  # Sums are split until a launch has about this many: a few for each multiprocessor.
LEAST_DOT_SIZE = 16  # of each side of a tl.dot
MOST_REGISTERS = 255  # of a thread. Unless it is told so, the assembler may spill a few to fit in one more program.
TERM_BLOCK_BYTES = 128  # of each row, that a program takes at a time along the sum of a product

# They differ from one pool to the next, so a kernel that reads adapters lists them in `do_not_specialize`.
POOL_SIZES = ("slot_pages", "page_shift")


class Launch(Protocol):
    """Runs a kernel on a grid."""

    def __call__(self, kernel: Any, grid: tuple[int, ...], **arguments: object) -> None: ...


def adapter_arguments(pool: PagedPool) -> dict[str, Any]:
    """Returns the arguments through which a kernel reads adapters."""
    return {
        "storage": pool.storage,
        "page_table": pool.page_table,
        "directory": pool.directory,
        "slot_pages": pool.slot_pages,
        "page_shift": pool.page_shift,
        "MODULES": pool.modules,
    }


def optional(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even for a tensor that it is told not to read."""
    return stand_in if tensor is None else tensor


def dot_size(size: int) -> int:
    """Returns the least side of a tl.dot that covers `size`."""
    return max(LEAST_DOT_SIZE, next_power_of_two(size))


def count_splits(programs: int, most: int) -> int:
    """Returns how many ways to split the sum of each of `programs`: a power of two, so few variants are compiled."""
    wanted = max(1, min(most, ENOUGH_PROGRAMS // programs))
    return 1 << (wanted.bit_length() - 1)
