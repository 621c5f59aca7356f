"""The engine runs on a thread of its own, so that the caller's stays free to answer Ctrl-C."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import TypeVar

from graft._data import without_temporary_files
from graft._display import Display
from graft._environment import offer_this_python
from graft._errors import Error, InputError
from graft._native import Channel

Result = TypeVar("Result")
# Answers the engine with the loss of the task that has this index.
OnLoss = Callable[[Channel, int], None]

SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


class Worker:
    """Calls take turns, all on the one thread that a GPU's context belongs to."""

    def __init__(self) -> None:
        offer_this_python()
        self.thread = futures.ThreadPoolExecutor(1, "graft")
        self.process = os.getpid()
        self.channels: set[Channel] = set()
        # The threads that the engine is waiting for.
        self.in_loss: set[int] = set()

    def stream(
        self, work: Callable[[Channel], Result], display: Display, on_loss: OnLoss | None = None
    ) -> Generator[str, None, Result]:
        """Yields the text that the work posts. Closing it stops the work."""
        if os.getpid() != self.process:
            raise Error("a model does not survive a fork; open it again in this process")
        if threading.get_ident() in self.in_loss:
            raise InputError(
                "a loss cannot call the model, which is waiting for it; call that beforehand"
            )
        channel = Channel()
        call = self.thread.submit(work, channel)
        try:
            self.channels.add(channel)
            call.add_done_callback(lambda _: channel.finish())
            done = False
            while not done:
                done = call.done()
                for event in channel.take(SECONDS_BETWEEN_SIGNAL_CHECKS):
                    kind, *values = json.loads(event)
                    if kind == "text":
                        yield values[0]
                    elif kind == "loss" and on_loss:
                        self.in_loss.add(threading.get_ident())
                        try:
                            on_loss(channel, values[0])
                        finally:
                            self.in_loss.discard(threading.get_ident())
                    else:
                        getattr(display, kind)(*values)
        finally:
            channel.stop()
            self.channels.discard(channel)
            if not call.cancel():
                futures.wait([call])
        if isinstance(error := call.exception(), Error):
            raise type(error)(without_temporary_files(str(error)))
        return call.result()

    def run(
        self, work: Callable[[Channel], Result], display: Display, on_loss: OnLoss | None = None
    ) -> Result:
        with contextlib.closing(self.stream(work, display, on_loss)) as stream:
            try:
                while True:
                    next(stream)
            except StopIteration as end:
                result: Result = end.value
                return result

    def post(self, work: Callable[[], None]) -> None:
        if os.getpid() == self.process:
            # Python refuses new work once it is ending.
            with contextlib.suppress(RuntimeError):
                self.thread.submit(work)

    def close(self, last: Callable[[], None], *, wait: bool) -> None:
        for channel in self.channels.copy():
            channel.stop()
        self.post(last)
        if os.getpid() == self.process:
            self.thread.shutdown(wait)
