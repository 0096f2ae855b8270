"""Bring a call's arrays to its GPU, and find it memory there."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opkiln.schedules.interface.program import Buffer
from opkiln.targets.cuda.device import HOST_DEVICE, MARGINS, Device, Stream


@contextlib.contextmanager
def on_gpu(
    device_at: Callable[[int], Device],
    queue: Any,
    addresses: Sequence[int],
    arrays: Sequence[tuple[Buffer, int]],
) -> Iterator[tuple[Device, Stream, Sequence[int]]]:
    """Make a call's GPU current, and yield it, the stream, and the arrays' addresses on it.

    `arrays` has each one's buffer and size. Unless `queue` is a `Stream`, they are on the host:
    inputs are copied in first, and outputs back at the end.
    """
    stream = queue if isinstance(queue, Stream) else Stream(HOST_DEVICE.get(), 0)
    device = device_at(stream.device)
    with device.current(), contextlib.ExitStack() as stack:
        if stream is queue:
            yield device, stream, addresses
            return
        copies, returning, margins = [], [], MARGINS.get() or {}
        for (buffer, size), host in zip(arrays, addresses, strict=True):
            margin = margins.get(host, 0)
            size += 2 * margin
            span = stack.enter_context(allocated(device, stream, size)), size
            if size and (margin or buffer.role == "input"):
                device.upload(span, host - margin, stream.handle)
            if size and (margin or buffer.role == "output"):
                returning.append((host - margin, span))
            copies.append(span[0] + margin)
        yield device, stream, copies
        for host, span in returning:
            device.download(host, span, stream.handle)


@contextlib.contextmanager
def allocated(device: Device, stream: Stream, size: int) -> Iterator[int]:
    """Yield the address of memory for work that is queued on `stream` within the block."""
    if not size:
        yield 0
    elif stream.allocate is not None:
        _owner, address = stream.allocate(size)
        yield address
    else:
        address = device.allocate(size, stream.handle)
        try:
            yield address
        finally:
            device.free(address, stream.handle)
