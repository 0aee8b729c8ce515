"""Integer arithmetic on sizes. Triton's equivalents cost microseconds per call on the host."""


def cdiv(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def get_alignment(*sizes: int, limit: int = 8) -> int:
    """Return the largest power of two, up to `limit`, that divides all `sizes`."""
    while any(size % limit for size in sizes):
        limit //= 2
    return limit


def get_width_bucket(size: int) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12, ... Widths vary less than row counts, so their buckets can be finer."""
    power = next_power_of_two(size)
    return power * 3 // 4 if size * 4 <= power * 3 else power
