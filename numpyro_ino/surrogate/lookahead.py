"""Searching two small candidates at a time.

A small search is mostly tracing, which holds Python's lock, and compiling, which does not. So one
thread can do each.
"""

from concurrent.futures import Future

from numpyro_ino.compiling import WORTH_OPTIMISING
from numpyro_ino.device import Workers
from numpyro_ino.inference.potential import SEARCH_GRADIENTS
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.trial import Trial


class Lookahead:
    """The searches that have been started on `workers`. Their results do not depend on that."""

    def __init__(self, workers: Workers, progress: Progress) -> None:
        self._workers, self._progress = workers, progress
        self._started: dict[str, Future[Search]] = {}

    def start(self, trial: Trial | str) -> bool:
        """Start on `trial` if it is one, and so small that it may be wasted. True if it runs."""
        if isinstance(trial, str):
            return False
        work = max(SEARCH_GRADIENTS * trial.plan.cheap.work(trial.job), trial.work)
        if work < WORTH_OPTIMISING and trial.candidate.name not in self._started:
            self._started[trial.candidate.name] = self._workers.submit(_scored_search, trial)
        return trial.candidate.name in self._started

    def search(self, trial: Trial) -> Search:
        """The result of `search_for_mode`."""
        if (name := trial.candidate.name) not in self._started:
            return search_for_mode(trial, self._progress)
        with self._progress.status(f"Trying the {name} prior"):
            return self._started[name].result()


def _scored_search(trial: Trial) -> Search:
    search = search_for_mode(trial, Progress(False))
    search.quick_errors()  # which it keeps
    return search
