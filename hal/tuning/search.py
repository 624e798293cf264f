"""Improves one choice at a time, judged on every call that has it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hal.base.choices import Value
from hal.base.errors import DeviceLostError
from hal.records.lookup import Index, indexed
from hal.records.record import Record, Subject
from hal.tuning.candidates import candidates
from hal.tuning.racing import Track
from hal.tuning.trials import Case, Trial


class _RejectedError(Exception):
    """Its arguments are the outcome and the cause."""


@dataclass
class _Progress:
    seconds: float = 0
    tried: list[dict[str, Value]] = field(default_factory=list)
    waiting: Iterator[dict[str, Value]] | None = None
    exhausted: bool = False


class Search:
    """`best` has each case's fastest trial so far, which is what the records `found` make of it."""

    def __init__(self, track: Track, clock: Callable[[], float]) -> None:
        self._track, self._clock = track, clock
        self._starts: dict[Case, Sequence[Index]] = {}
        self._progress: dict[Subject, _Progress] = {}
        self.best: dict[Case, Trial] = {}
        self.found: dict[Subject, Record] = {}
        self.outcomes: Counter[str] = Counter()
        self.rejections: list[str] = []

    @property
    def searched(self) -> list[Subject]:
        return [subject for subject, progress in self._progress.items() if progress.tried]

    def start_from(self, first: Trial) -> None:
        self._starts[first.case], self.best[first.case] = first.chooser.indexes, first

    def step(self) -> bool:
        """Tries a candidate for the choice that has had the least time. False once none is left."""
        asked = {subject: trial for trial in self.best.values() for subject in trial.choices}
        states = {subject: self._progress.setdefault(subject, _Progress()) for subject in asked}
        remaining = [subject for subject, progress in states.items() if not progress.exhausted]
        if not remaining:
            return False
        subject = min(remaining, key=lambda subject: states[subject].seconds)
        progress, trial, start = states[subject], asked[subject], self._clock()
        if progress.waiting is None:
            choice = trial.choices[subject]
            progress.waiting = candidates(choice, trial.chooser.answered[choice])
        values = next((x for x in progress.waiting if x not in progress.tried), None)
        if values is None:
            progress.exhausted = True
            return True
        self.outcomes[self._try(Record(*subject, values))] += 1
        progress.tried.append(values)
        progress.seconds += self._clock() - start
        return True

    def audit(self) -> None:
        """Drops each record that doesn't win again, as noise may last for as long as a race."""
        for subject in list(self.found):
            others = {other: record for other, record in self.found.items() if other != subject}
            try:
                with _rejecting():
                    trials, pairs = self._trials(subject, others)
                    if pairs and self._track.speedup([(without, best) for best, without in pairs]):
                        continue
                    _check(pairs)
            except _RejectedError:  # the others need it
                continue
            self.found = others
            self.best.update({trial.case: trial for trial in trials})

    def _try(self, record: Record) -> str:
        """Returns the outcome."""
        subject = record.subject
        try:
            with _rejecting():
                trials, pairs = self._trials(subject, {**self.found, subject: record})
                for _, new in pairs:
                    new.case.reference()  # before a candidate can harm the inputs
                if not pairs or (speedup := self._track.speedup(pairs)) is None:
                    return "no faster"
                _check(pairs)  # last, since on a fast device it takes the longest
        except _RejectedError as error:
            outcome, cause = error.args
            self.rejections.append(f"{record.choice} {record.values}: {cause}")
            return str(outcome)
        earlier = self.found[subject].speedup if subject in self.found else 1
        self.found[subject] = Record(*subject, record.values, round(earlier * speedup, 3))
        self.best.update({trial.case: trial for trial in trials})
        for other in {other for trial in trials for other in trial.choices} & self._progress.keys():
            self._progress[other].waiting, self._progress[other].exhausted = None, False  # its space may move
        return "faster"

    def _trials(
        self, subject: Subject, records: Mapping[Subject, Record]
    ) -> tuple[list[Trial], list[tuple[Trial, Trial]]]:
        """Trials with `records` of the cases that have the choice; and those whose code is new, each
        after the best so far."""
        index = indexed(records.values())
        cases = [case for case, best in self.best.items() if subject in best.choices]
        trials = [Trial(case, [index, *self._starts[case]]) for case in cases]
        return trials, [(self.best[new.case], new) for new in trials if not new.is_same(self.best[new.case])]


def _check(pairs: Sequence[tuple[Trial, Trial]]) -> None:
    if wrong := next((new for _, new in pairs if not new.is_right()), None):
        raise _RejectedError("wrong", f"wrong results for {wrong.case.title}")


@contextlib.contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except (DeviceLostError, _RejectedError):
        raise
    except Exception as error:  # a user's kernel may refuse its constants in any way
        raise _RejectedError("failed", f"{type(error).__name__}: {error}".splitlines()[0]) from None
