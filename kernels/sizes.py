"""Whole-number arithmetic for sizes that come in blocks."""


def ceil_div(count: int, block: int) -> int:
    """Returns the number of blocks that it takes to hold `count` things."""
    return (count + block - 1) // block


def round_up(count: int, block: int) -> int:
    return ceil_div(count, block) * block


def next_power_of_two(count: int) -> int:
    """Returns the least power of two that is at least a positive `count`."""
    return 1 << (count - 1).bit_length()
