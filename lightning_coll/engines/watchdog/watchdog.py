"""The watchdog of one rank for one run: its thread, and what it does about a verdict."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lightning_coll.engines.watchdog import long_work, processes, report, stacks
from lightning_coll.engines.watchdog.beats import Beat, Notice, State, pack_ranks, unpack_ranks
from lightning_coll.engines.watchdog.link import Link, current_link
from lightning_coll.engines.watchdog.lookout import Lookout
from lightning_coll.engines.watchdog.sampler import Position, Sampler
from lightning_coll.engines.watchdog.scene import Scene
from lightning_coll.engines.watchdog.timing import TIMING, Attempt
from lightning_coll.engines.watchdog.verdicts import Verdict, judge
from lightning_coll.errors import RankMismatchError
from lightning_coll.local.logs import FILE_ONLY, get_logger

log = get_logger(__name__)

_CHATTY_SIZE = 16


class Watchdog:
    """Build it, and later call ``stop``, on the thread that trains."""

    def __init__(
        self,
        link: Link,
        hang_timeout_s: float,
        position: Callable[[], Position],
        folder: Callable[[], Path],
        has_more_jobs: bool,
    ) -> None:
        """A process that ``has_more_jobs`` is ended only if its training thread cannot leave the run."""
        self._has_more_jobs = has_more_jobs
        self.ended_job = self._doomed = False
        self._link = link
        self._run = link.runs
        self._hang_timeout_s = hang_timeout_s
        self._folder = folder
        self._sampler = Sampler(link.rank, self._run, position)
        self._lookout = Lookout(link, self._run)
        self._beat = link.stamp(self._sampler.beat)
        self._last: Beat | None = None
        self._exception: BaseException | None = None
        self._handled: set[str] = set()
        self._reported_at: object = None
        self._wake = threading.Event()
        self._to_confirm: list[threading.Event] = []
        self._undo = ExitStack()
        self._undo.enter_context(processes.showing_stack_on_request())
        link.beat_now = self._beat_now
        self._undo.callback(setattr, link, "beat_now", None)
        self._thread = threading.Thread(target=self._keep_watching, name="watchdog", daemon=True)
        self._thread.start()

    def wait_for_end(self, limit_s: float) -> None:
        self._thread.join(limit_s)

    def stop(self, exception: BaseException | None) -> None:
        """Leave the run. With an exception, first learn whether the others have one too, or must be told."""
        with self._undo:
            self._exception = exception
            self._last = self._sampler.last(exception)
            self._wake.set()
            self._thread.join()
        if isinstance(exception, RankMismatchError) and self._link.rank == 0 and not self.ended_job:
            # All ranks raise it, so the console has it already.
            path = self._path(f"mismatch-{self._run}")
            text = f"{report.PREFIX} {exception}\n{report.stack_section([0], stacks.everything(exception))}"
            Attempt(lambda: _append(path, text)).finished(TIMING.parting_s)

    def _path(self, name: str) -> Path:
        return self._folder() / f"watchdog-{self._link.job}-{name}.txt"

    def _beat_now(self) -> None:
        """Return once a fresh beat is posted: the caller may be about to hold the GIL."""
        posted = threading.Event()
        self._to_confirm.append(posted)
        self._wake.set()
        posted.wait(TIMING.confirm_s)

    # The thread

    def _keep_watching(self) -> None:
        """If this thread ended over a passing lack of threads or memory, the others would take the rank for frozen."""
        said = False
        while True:
            try:
                return self._watch()
            except Exception as error:
                if not said:
                    cause = f"{type(error).__name__}: {error}"
                    processes.say(f"{report.PREFIX} Rank {self._link.rank} missed a heartbeat ({cause}).")
                if self._last or self._doomed:  # the run is over, or the deadline for this process's exit is set
                    return
                said = True
                time.sleep(TIMING.beat_s)

    def _watch(self) -> None:
        pause_s, lingered_s, before = 0.002, 0.0, time.monotonic()
        while True:
            self._wake.clear()
            waiting, self._to_confirm = self._to_confirm, []
            now = time.monotonic()
            # A long gap means that this process was stopped or starved, which is no evidence against anyone.
            elapsed_s, before = min(now - before, 4 * TIMING.beat_s), now
            last = self._last
            if last:
                last.waited_s = round(lingered_s, 2)
                self._lookout.catch_up(TIMING.confirm_s)
            self._beat = self._link.stamp(last or self._sampler.sample(elapsed_s))
            scene = self._lookout.look(self._beat, elapsed_s, TIMING.confirm_s if last else TIMING.beat_s)
            for posted in waiting:
                posted.set()
            self._act(scene)
            if last is None and not self.ended_job:
                self._wake.wait(TIMING.beat_s)
                continue
            if self.ended_job or self._may_leave(lingered_s):
                break
            time.sleep(pause_s)
            # If this rank exits with an error, a launcher kills rank 0, and with it the checkpoint that it is writing.
            if not (self._beat.state == State.FAILED and self._lookout.rank_zero_writes):
                lingered_s += time.monotonic() - now
            pause_s = min(1.5 * pause_s, TIMING.beat_s / 2)
        if not self.ended_job:
            self._lookout.release()

    def _may_leave(self, lingered_s: float) -> bool:
        link, lookout, state = self._link, self._lookout, self._beat.state
        if lingered_s >= (TIMING.farewell_s if state == State.OUTSIDE else TIMING.linger_s):
            return True
        if isinstance(self._exception, KeyboardInterrupt):
            return True
        if state == State.STRANDED:
            return False
        if link.rank == 0:
            return lookout.store_lost or (lookout.news is not None and lookout.news.released >= link.size - 1)
        all_left = lookout.news is not None and lookout.news.left >= link.size
        return state == State.OUTSIDE or all_left or lookout.rank_zero_done or lookout.store_lost

    def _act(self, scene: Scene | None) -> None:
        notice = self._lookout.notice
        if notice.fatal or (notice.run == self._run and notice.name not in self._handled):
            self._follow(notice)
        elif scene and self._beat.state != State.OUTSIDE and (verdict := judge(scene, self._hang_timeout_s)):
            name = report.name_of(verdict, scene)
            if verdict.fatal or (name not in self._handled and self._reported_at != self._sampler.progress):
                self._announce(verdict, scene, name)

    def _announce(self, verdict: Verdict, scene: Scene, name: str) -> None:
        link, lookout = self._link, self._lookout
        notice = Notice(
            run=self._run,
            name=name,
            fatal=verdict.fatal,
            headline=verdict.headline,
            path=str(self._path(name)),
            silent=pack_ranks(tuple(scene.silent)),
            unreachable=pack_ranks(tuple(scene.silent | (scene.in_state(State.OUTSIDE) & set(verdict.blamed)))),
            failed=pack_ranks(tuple(scene.in_state(State.FAILED))),
        )
        news = lookout.news if lookout.store_usable else None
        if news and not lookout.ask(lambda: link.board.announce(notice, news.notice), TIMING.confirm_s):
            return  # another judge was first, or the store has just stopped; the next beat will tell
        self._begin(notice)
        path, summary = Path(notice.path), report.summary(verdict, scene)
        # Without the store every rank gets here, and the one that creates the file speaks for them.
        created = Attempt(lambda: _append(path, summary + "\n", exclusive=news is None))
        saved = created.finished(TIMING.parting_s) and created.error is None
        if isinstance(created.error, FileExistsError):
            own = self._own_stacks()
            time.sleep(TIMING.parting_s / 2)
            added = Attempt(lambda: _add_to_report(path, report.stack_section([link.rank], own)))
            added.finished(TIMING.parting_s)
            notice.headline = added.result or notice.headline
        else:
            where = (
                f"Stacks of all ranks: {path}" if saved else f"Could not write {path}: {created.error or 'timed out'}"
            )
            processes.say(f"\n{summary}\n{where}")
            _record(summary)
            hosts = {rank: str(process) for rank, process in enumerate(link.processes)}
            text = report.details(verdict, scene, hosts, self._collect_stacks(notice, scene))
            Attempt(lambda: _append(path, text)).finished(TIMING.parting_s)
            if notice.fatal and news is None:
                time.sleep(TIMING.parting_s)  # a launcher may end the others as soon as this rank exits
        self._show_silent(notice)
        if notice.fatal:
            self._end(notice)

    def _follow(self, notice: Notice) -> None:
        self._begin(notice)
        own = self._own_stacks()
        self._lookout.ask(lambda: self._link.board.post_stacks(notice, own), TIMING.parting_s)
        self._show_silent(notice)
        if notice.fatal:
            time.sleep(TIMING.parting_s)  # a launcher may end the judge as soon as this rank exits
            self._end(notice)

    def _begin(self, notice: Notice) -> None:
        self._handled.add(notice.name)
        self._reported_at = self._sampler.progress
        if notice.fatal:
            self._doomed = True
            processes.exit_at_the_latest(TIMING.cleanup_s)

    def _show_silent(self, notice: Notice) -> None:
        """A last beat may be half a second old. The first rank on the host that can asks for the present place."""
        link, silent = self._link, unpack_ranks(notice.silent)
        if all(rank in silent or rank > link.rank for rank in link.neighbours):
            for rank in sorted(silent.intersection(link.neighbours))[:2]:
                processes.say(f"{report.PREFIX} If rank {rank} holds the GIL, its stack follows.")
                link.processes[rank].show_stack()

    def _own_stacks(self) -> str:
        recorder = Attempt(stacks.flight_records)
        recorder.finished(TIMING.parting_s / 3)
        return stacks.everything(self._exception) + (recorder.result or "")

    def _collect_stacks(self, notice: Notice, scene: Scene) -> dict[int, str]:
        link, lookout = self._link, self._lookout
        others = set(scene.beats) - scene.in_state(State.OUTSIDE) - scene.silent - scene.gone - {link.rank}
        own = self._own_stacks()

        def all_posted() -> bool:
            posted = lookout.ask(lambda: link.board.stacks_posted(notice), TIMING.parting_s)
            return posted is None or posted >= len(others)

        processes.wait_until(all_posted, TIMING.farewell_s)
        found = lookout.ask(lambda: link.board.read_stacks(notice, others), TIMING.parting_s) if others else None
        return {**(found or {}), link.rank: own}

    def _end(self, notice: Notice) -> None:
        """Exit, unless this rank has an exception of its own to raise."""
        link = self._link
        self.ended_job = True
        host = link.processes[link.rank].host
        first_on_host = all(process.host != host for process in link.processes[: link.rank])
        if link.size <= _CHATTY_SIZE or first_on_host:
            processes.say(f"{report.PREFIX} Rank {link.rank} stops. {notice.headline}")
        _record(f"Rank {link.rank} stops. {notice.headline} See {notice.path}")
        unreachable = unpack_ranks(notice.unreachable).intersection(link.neighbours)
        time.sleep(TIMING.parting_s / 3 * bool(unreachable))  # a neighbour may still be asking for their stacks
        for rank in unreachable:
            link.processes[rank].kill()
        if not self._leaves_by_itself():
            # The rank with the exception goes first, so that a launcher shows its error and not our exit code.
            failed = [link.processes[rank] for rank in unpack_ranks(notice.failed)]
            processes.wait_until(lambda: not any(process.alive_here() for process in failed), 2 * TIMING.parting_s)
            if self._beat.operation and (failed or self._has_more_jobs):
                # A peer's exit breaks the wait, which runs the on_exception hooks.
                limit_s = TIMING.cleanup_s / 2 if self._has_more_jobs else TIMING.parting_s
                processes.wait_until(lambda: self._last is not None, limit_s)
        processes.wait_until(lambda: not stacks.writing_checkpoint(), TIMING.settle_s)
        if not self._leaves_by_itself():
            processes.exit_now(show_workers=self._beat.activity == stacks.LOADING)

    def _leaves_by_itself(self) -> bool:
        state = self._last and self._last.state
        return state == State.FAILED or (state == State.STRANDED and self._has_more_jobs)


def announce_long_work(ending: bool = False) -> None:
    """Let the other ranks know of a change in this rank's allowances, also between two runs."""
    link = current_link()
    if link is None:
        return
    if link.beat_now is not None:
        if not ending:
            link.beat_now()
    elif link.last_beat is not None:
        # Never zero: outside a run only a negative clock counts, and the end of long work is progress.
        beat = link.stamp(replace(link.last_beat, idle_s=-max(long_work.spend(), TIMING.beat_s)))
        if not (0 in link.neighbours and link.processes[0].has_ended()):  # torch is loud about a closed store
            Attempt(lambda: link.board.exchange(beat)).finished(TIMING.confirm_s)


def _record(text: str) -> None:
    """Into this rank's log file, unless the thread that hangs holds the lock of logging."""
    Attempt(lambda: log.error("%s", text, extra=FILE_ONLY)).finished(TIMING.parting_s / 3)


def _add_to_report(path: Path, text: str) -> str:
    """Return the headline of the report, which another rank has begun."""
    _append(path, text)
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline().removeprefix(report.PREFIX).strip()


def _append(path: Path, text: str, exclusive: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if not exclusive else "x", encoding="utf-8", errors="replace") as file:
        file.write(text)
