"""Size limits that reject a model before it can exhaust the memory."""

from swishpress.api.errors import Code, SwishpressError

# The weights in one protobuf message, whose limit is 2 GiB. A PyTorch file is converted to one message.
MAX_WEIGHT_BYTES = 2**31 - 2**24
# 16 billion weights in half precision, or 8 billion in float32.
MAX_EXTERNAL_DATA_BYTES = 2**35
# A training checkpoint holds optimizer state in addition to the weights.
MAX_UNPACKED_BYTES = 4 * MAX_WEIGHT_BYTES
MAX_NODES = 100_000


def require_within_limit(unit: str, count: int, limit: int) -> None:
    """Raise `SwishpressError` if `count` exceeds `limit`. `unit` names what is counted, such as "nodes"."""
    if count > limit:
        raise SwishpressError(
            Code.LIMIT_EXCEEDED,
            f"The model has {count:,} {unit}; the limit is {limit:,}. Send a smaller model.",
        )
