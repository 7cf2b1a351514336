"""Ctrl-C during a compiled program that calls back into Python.

Python handles a signal in the next Python code that its main thread runs. Inside such a program
that is a callback, usually before its first line, and XLA reports whatever a callback raises as an
error of its own. So Ctrl-C is held back there. The callback stops the program at a safe point, and
`KeyboardInterrupt` is raised in the frame that called the program, as soon as that runs again.
"""

import signal
import sys
import threading
from types import FrameType
from typing import NoReturn

_JAX_CALLBACKS = "jax._src.buffer_callback"


class _State(threading.local):
    interrupted = False


_state = _State()


def watch_for_interrupts() -> None:
    """Stand in for Python's default handler of Ctrl-C. A program's own handler is left alone."""
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        signal.signal(signal.SIGINT, _handle)


def stop_if_interrupted() -> None:
    """In a callback, stop the compiled program if Ctrl-C is being held back."""
    if _state.interrupted:
        raise KeyboardInterrupt


def _handle(number: int, frame: FrameType | None) -> None:
    caller = _caller_of_program(frame)
    if caller is None:
        raise KeyboardInterrupt
    _state.interrupted = True
    # Only a trace function can raise in another frame. Python turns tracing off once one has.
    caller.f_trace, caller.f_trace_opcodes = _deliver, True
    sys.settrace(lambda *_: None)


def _deliver(frame: FrameType, *_: object) -> NoReturn:
    _state.interrupted = frame.f_trace_opcodes = False
    raise KeyboardInterrupt


def _caller_of_program(frame: FrameType | None) -> FrameType | None:
    """The frame that called the compiled program, if `frame` is inside one of its callbacks."""
    while frame is not None:
        # XLA enters Python through a function that JAX defines while it lowers the callback.
        in_jax = frame.f_globals.get("__name__") == _JAX_CALLBACKS
        if in_jax and "lowering.<locals>" in frame.f_code.co_qualname:
            return frame.f_back
        frame = frame.f_back
    return None
