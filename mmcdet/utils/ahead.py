"""Fetching the next batch while the model works on this one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def read_ahead[T](batches: Iterator[T]) -> Iterator[T]:
    """In a thread. A batch is never None."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch
