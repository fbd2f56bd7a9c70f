"""What the ranks of a job say to each other. Every rank makes the same calls, in the same order."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lpm_nerfstudio.errors import UserError

Message = TypeVar("Message")
PATIENCE = timedelta(hours=1)
"""For a rank that is busy, or whose machine has vanished. One that ends closes its sockets, which is seen at once."""


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError(
            "Lost contact with another rank: it has failed or was killed, or its machine cannot be reached. Any "
            f"message of its own is on that machine's terminal.\nCause: {str(error).splitlines()[0][:300]}\n"
        ) from None


class Group:
    """Messages are CPU tensors, which go over gloo and never wait for a GPU. Tensors go from device to device."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.is_first = self.rank == 0

    @_in_contact()
    def highest(self, *numbers: int) -> list[int]:
        """Of each number, among the ranks."""
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX)
        return message.tolist()

    def wait(self) -> None:
        self.highest(0)

    @_in_contact()
    def message_of(self, sender: int, message: Message) -> Message:
        """Tensors, which arrive on the CPU, and plain data. Unlike torch's own call for objects, it runs no code."""
        file = io.BytesIO()
        if self.rank == sender:
            torch.save(message, file)
        (size,) = self.highest(file.tell())
        data = torch.frombuffer(file.getbuffer() if self.rank == sender else bytearray(size), dtype=torch.uint8)
        dist.broadcast(data, sender)
        return torch.load(io.BytesIO(data.numpy().data), "cpu", weights_only=True)

    def messages(self, own: Message) -> list[Message]:
        """One from each rank."""
        return [self.message_of(sender, own) for sender in range(self.count)]

    @_in_contact()
    def add_up(self, values: Tensor) -> None:
        dist.all_reduce(values)

    @_in_contact()
    def keep_largest(self, values: Tensor) -> None:
        dist.all_reduce(values, dist.ReduceOp.MAX)

    @_in_contact()
    def copy_from_first(self, values: Tensor) -> None:
        if values.numel():
            dist.broadcast(values, 0)
