"""What `fit` and `infer` show as they go, on one line, and keep as notes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from tqdm import tqdm


@dataclass
class _Line:
    """The one bar: the `tasks` under way, oldest first, and the share of a budget `left`."""

    bar: tqdm
    left: Callable[[], float] | None
    tasks: dict[object, str] = field(default_factory=dict)

    def draw(self, at_once: bool = False) -> None:
        if self.left:
            self.bar.n = 100 * (1 - min(max(self.left(), 0), 1))
            self.bar.unit = f"{100 - self.bar.n:.0f}% of the budget is left. "
        self.bar.set_description_str(" › ".join(self.tasks.copy().values()), refresh=at_once)
        self.bar.update(0)  # which draws at most once a second


_LINE: ContextVar[_Line | None] = ContextVar("line", default=None)


class Progress:
    """A bar and notes, which go to the standard error if they are `shown`."""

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

    @contextmanager
    def bar(self, left: Callable[[], float] | None = None) -> Iterator[_Line | None]:
        """A context in which all tasks, of any `Progress`, share one line.

        Args:
            left: Gives the share of the job's budget that is left.
        """
        if not self.shown or _LINE.get():
            yield _LINE.get()
            return
        form = "{elapsed} " + "|{bar:10}| {unit}" * bool(left) + "{desc}"
        options = {"total": 100, "unit": "", "leave": False, "mininterval": 1, "miniters": 0}
        with tqdm(None, bar_format=form, **options) as bar:
            token = _LINE.set(_Line(bar, left))
            try:
                yield _LINE.get()
            finally:
                _LINE.reset(token)

    @contextmanager
    def status(self, task: str) -> Iterator[Callable[[], None]]:
        """A context that shows `task`. In that, `{n}` counts the calls of the function it gives."""
        with self.bar() as line:
            if line is None:
                yield lambda: None
                return
            key, done = object(), 0

            def count() -> None:
                nonlocal done
                done += 1
                line.tasks[key] = task.replace("{n}", str(done))
                line.draw()

            line.tasks[key] = task.replace("{n}", "0")
            line.draw(at_once=True)
            try:
                yield count
            finally:
                del line.tasks[key]

    def tracker(self, task: str) -> Callable[[Iterable], Iterable]:
        """A function that counts the items of an iterable as `task`."""
        return partial(self._track, task)

    def _track(self, task: str, items: Iterable) -> Iterator:
        total = f" of {len(items)}" if isinstance(items, Sized) else ""
        with self.status(f"{task}: {{n}}{total}") as count:
            for item in items:
                yield item
                count()
