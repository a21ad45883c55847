"""The number of CPU threads that a run uses."""

from typing import Any

import torch
from lightning.pytorch import Callback


class ThreadLimit(Callback):
    """Threads synchronize after every operation, which is slow on a busy machine, so fewer can be faster.

    The count affects floating-point rounding, so it is a stored setting and does not adapt to the load.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count, self.previous_count = thread_count, torch.get_num_threads()

    def setup(self, *_: Any, **__: Any) -> None:
        torch.set_num_threads(self.thread_count)

    def teardown(self, *_: Any, **__: Any) -> None:
        torch.set_num_threads(self.previous_count)

    on_exception = teardown
