"""Splitting an iterable into batches that are bounded in count and in bytes."""

from collections.abc import Callable, Iterable, Iterator

DEFAULT_BATCH_SIZE = 256
MAX_BATCH_BYTES = 4 * 1024 * 1024


def iter_batches[T](
    items: Iterable[T],
    get_size: Callable[[T], int],
    max_count: int = DEFAULT_BATCH_SIZE,
    max_bytes: int = MAX_BATCH_BYTES,
) -> Iterator[list[T]]:
    """Split `items` lazily into batches of at most `max_count` items.

    A batch also ends with the item that brings the sum of `get_size` to `max_bytes` or more.
    """
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        batch.append(item)
        batch_bytes += get_size(item)
        if len(batch) >= max_count or batch_bytes >= max_bytes:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
