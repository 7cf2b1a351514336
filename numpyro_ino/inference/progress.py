"""What `fit` and `infer` show as they go, and keep as notes."""

import sys
from collections.abc import Callable, Iterable
from functools import partial

from tqdm import tqdm


class Progress:
    """Bars and notes, which go to the standard error if they are `shown`."""

    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self.notes: list[str] = []

    def say(self, note: str) -> None:
        """Show a note, and keep it."""
        self.notes.append(note)
        self.show(note)

    def show(self, line: str) -> None:
        """Show a line that is not worth keeping."""
        if self.shown:
            tqdm.write(line, file=sys.stderr)

    def tracker(self, label: str) -> Callable[[Iterable], Iterable]:
        """A function that puts a progress bar on an iterable."""
        return partial(tqdm, desc=label, disable=not self.shown, leave=False, mininterval=1)

    def status(self, line: str) -> tqdm:
        """A context that shows `line`, in which `{n}` counts the calls of its `update`."""
        return tqdm(bar_format=line, disable=not self.shown, leave=False, mininterval=1)
