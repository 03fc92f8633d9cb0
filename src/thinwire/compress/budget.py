"""What a compression ratio means in bytes."""

LOSSLESS_BELOW = 1.05  # Lossless is within 5% of any ratio under this.


def is_lossless(ratio: float) -> bool:
    """Whether a message at this ratio carries every value whole."""
    return ratio < LOSSLESS_BELOW


def dense_bytes(weights: int) -> int:
    """The size that ratios are measured against: float32, whatever type the weights have."""
    return 4 * weights


def budget_bytes(weights: int, ratio: float) -> float:
    """The size of one message for so many weights."""
    return dense_bytes(weights) / ratio
