"""The engine runs on a thread of its own, so that the caller's stays free to answer Ctrl-C."""

import atexit
import contextlib
import json
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graft._data import without_temporary_files
from graft._display import Display
from graft._environment import offer_this_python
from graft._errors import Error, InputError
from graft._native import Channel

Result = TypeVar("Result")
# Answers the engine with the loss of the task that has this index.
OnLoss = Callable[[Channel, int], None]

SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05

workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


@atexit.register
def close_workers() -> None:
    """Python must not end while the engine is in a call."""
    for worker in list(workers):
        worker.close(lambda: None, wait=True)


@dataclass
class Job:
    work: Callable[[], Any]
    is_last: bool = False
    call: futures.Future[Any] = field(default_factory=futures.Future)

    def run(self) -> bool:
        """Whether other jobs may follow."""
        if self.call.set_running_or_notify_cancel():
            try:
                self.call.set_result(self.work())
            except BaseException as error:
                self.call.set_exception(error)
        return not self.is_last


class Worker:
    """Calls take turns, all on the one thread that a GPU's context belongs to.

    Finalizers call `post` and `close`, and the garbage collector runs them inside any other code.
    So this is no ThreadPoolExecutor, whose `submit` deadlocks inside another `submit`.
    """

    def __init__(self) -> None:
        offer_this_python()
        self.jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.process = os.getpid()
        self.channels: set[Channel] = set()
        # The threads that the engine is waiting for.
        self.in_loss: set[int] = set()
        self.thread = threading.Thread(target=self.serve, name="graft", daemon=True)
        self.thread.start()
        workers.add(self)

    def serve(self) -> None:
        # No variable holds the job, so its rows are freed before the next one comes.
        while self.jobs.get().run():
            pass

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
        call = self.post(lambda: work(channel))
        try:
            self.channels.add(channel)
            call.add_done_callback(lambda _: channel.finish())
            done = False
            while not done:
                done = call.done() or not self.thread.is_alive()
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
            self.channels.discard(channel)
            # After a fork, the locks may be held by a thread that is gone.
            if os.getpid() == self.process:
                channel.stop()
                if not call.cancel() and self.may_wait():
                    futures.wait([call])
        if call.cancelled():
            raise InputError("the model is closed")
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

    def post(self, work: Callable[[], Result]) -> futures.Future[Result]:
        self.jobs.put(job := Job(work))
        return job.call

    def may_wait(self) -> bool:
        """The collector may run a finalizer on the very thread that it would wait for."""
        return threading.current_thread() is not self.thread

    def close(self, last: Callable[[], None], *, wait: bool) -> None:
        if os.getpid() != self.process:
            return
        for channel in self.channels.copy():
            channel.stop()
        self.jobs.put(Job(last, is_last=True))
        if wait and self.may_wait():
            self.thread.join()
