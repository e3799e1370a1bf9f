"""`--watch`: follows a live run, which restarts, rewrites its saves and deletes old ones."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from reloom.conversion.runs import Convert, Export, Iterations, export, given_up, wanted_saves, words_for
from reloom.errors import ReloomError
from reloom.layouts.registry import saves_in
from reloom.layouts.saves import Save, number_in
from reloom.opening.companions import KNOWN, LEGAL
from reloom.storage.location import Location, noting_files

POLL_SECONDS = 5.0
_LONGEST_PAUSE_POLLS = 120
_LOOKS_AT_A_URL = 4  # In one poll, so many exported saves are asked whether they were rewritten.


@dataclass(frozen=True, repr=False)
class _Hiding(Location):
    """A run's folder without some of its saves, so that no layout opens those again."""

    hidden: frozenset[str] = frozenset()

    def names(self) -> list[str]:
        return [name for name in super().names() if name not in self.hidden]


@dataclass
class Watch:
    run: Location
    destination: Location
    convert: Convert
    # Each save has the stamps of its files, by path.
    _exported: dict[str, Mapping[str, str]] = field(default_factory=dict)
    _turns: deque[str] = field(default_factory=deque)
    _rewritten: set[str] = field(default_factory=set)
    # Each has how often it failed, and the poll to try again at.
    _failures: dict[str, tuple[Save, int, int]] = field(default_factory=dict)
    _said: set[tuple[str, str]] = field(default_factory=set)

    def exports(self, iterations: Iterations | None) -> Iterator[Export]:
        """This ends only if the saves were named, once each is exported or can no longer come."""
        if self.run.is_file():
            raise ReloomError(f"{self.run} is a file, and --watch follows a run's folder.", code="usage")
        wanted = wanted_saves(iterations)
        waiting = set(wanted)
        for poll in itertools.count():
            try:
                for outcome in self._poll(poll, wanted, waiting):
                    waiting -= words_for(outcome.save) if outcome.report or outcome.is_final else set()
                    yield outcome
            except ReloomError as refusal:  # The run is deleting an old save, or its storage is away.
                if refusal.code not in ("storage", "not_found", "source_changed"):
                    raise
                yield from self._once(self.run, str(refusal).rstrip(".")) if refusal.code == "storage" else ()
            if wanted and not waiting:
                return
            time.sleep(POLL_SECONDS)

    def _poll(self, poll: int, wanted: set[str], waiting: set[str]) -> Iterator[Export]:
        run = self.run.afresh()
        self._look_for_rewrites(run)
        # The newest stays in sight, so that the folder is still known as this layout's run.
        at_rest = [name for name in self._exported if name not in self._rewritten]
        saves = saves_in(_Hiding(run.path, run.files, frozenset(at_rest[:-1])))
        if not saves and not self._exported:
            yield from self._once(run, "it holds no save yet" if run.is_dir() else "it does not exist yet")
        present = {word for save in saves for word in words_for(save)}
        for name in self._rewritten - present if run.is_dir() else ():  # The run has deleted it.
            del self._exported[name]
            self._turns.remove(name)
            self._rewritten.remove(name)
        for name in self._failures.keys() - present if run.is_dir() else ():
            yield given_up(self._failures.pop(name)[0], self.destination)
        newest = max((save.number or 0 for save in saves if not save.unfinished), default=0)
        for word in sorted(waiting - present):
            if (number := number_in(word)) is not None and number < newest:
                yield given_up(Save(run / word), self.destination)
        for save in saves:
            _, count, due = self._failures.get(save.name, (save, 0, 0))
            if (
                save.unfinished
                or save.name in at_rest
                or poll < due
                or (wanted and not words_for(save) & wanted)
            ):
                continue
            if save.name in self._rewritten and not all(self._changed(run, save.name)):
                yield from self._once(save.path, "only some of its files were written again so far")
                continue
            with noting_files() as files:
                outcome = export(save, self.destination, self.convert)
            self._failures.pop(save.name, None)
            if outcome.report:
                self._remember(save, files)
            elif not outcome.is_final:
                self._failures[save.name] = save, count + 1, poll + min(2**count, _LONGEST_PAUSE_POLLS)
            yield outcome

    def _remember(self, save: Save, files: Iterable[Location]) -> None:
        if self._exported.pop(save.name, None) is None:
            self._turns.append(save.name)
        inside = (f"{save.path.path}/", f"{save.path.path}.")
        self._exported[save.name] = {
            file.path: file.stamp() for file in files if file.path.startswith(inside) and _is_weights(file)
        }
        self._rewritten.discard(save.name)

    def _look_for_rewrites(self, run: Location) -> None:
        for _ in range(len(self._turns) if run.is_local else min(len(self._turns), _LOOKS_AT_A_URL)):
            self._turns.rotate()
            if any(itertools.islice(self._changed(run, self._turns[0]), _LOOKS_AT_A_URL)):
                self._rewritten.add(self._turns[0])

    def _changed(self, run: Location, name: str) -> Iterator[bool]:
        for path, stamp in self._exported[name].items():
            yield not (file := Location(path, run.files)).is_file() or file.stamp() != stamp

    def _once(self, place: Location, reason: str) -> Iterator[Export]:
        if (place.path, reason) not in self._said:
            self._said.add((place.path, reason))
            yield Export(Save(place, reason), self.destination)


def _is_weights(file: Location) -> bool:
    return (
        file.name not in KNOWN
        and file.name not in LEGAL
        and not file.name.endswith((".json", ".py", ".yaml"))
    )
