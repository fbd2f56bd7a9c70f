"""Brings photographs that are not kept on the GPU to it, a step before they are needed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class Uploads:
    """Another thread reads an item and pins its bytes, and another stream copies them. Training waits for neither."""

    def __init__(self, items: Sequence[dict], device: torch.device | str) -> None:
        self._items, self._stream, self._worker = items, torch.cuda.Stream(device), ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[tuple[dict, torch.cuda.Event]]] = {}

    def read_ahead(self, index: int) -> None:
        self._ahead = {index: self._worker.submit(self._copy, index)}

    def __getitem__(self, index: int) -> dict:
        item, copied = ahead.result() if (ahead := self._ahead.get(index)) else self._copy(index)
        training = torch.cuda.current_stream(self._stream.device)
        training.wait_event(copied)
        for values in filter(torch.is_tensor, item.values()):
            values.record_stream(training)  # or the next copy could take its memory while a step still reads it
        return item

    def _copy(self, index: int) -> tuple[dict, torch.cuda.Event]:
        item = dict(self._items[index])
        with torch.cuda.stream(self._stream):
            for key, values in item.items():
                if torch.is_tensor(values):
                    item[key] = values.contiguous().pin_memory().to(self._stream.device, non_blocking=True)
            return item, self._stream.record_event()
