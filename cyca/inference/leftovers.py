"""What earlier runs left in an output folder, besides the files that this one makes.

An output is removed only if cyca made it, nobody has changed it, and this run has made what replaces it.
"""

import logging
import os
from collections.abc import Iterator, Sequence

from cyca.data.layout import Layout
from cyca.data.tables import Table
from cyca.errors import CycaError
from cyca.inference.folder_jobs import COPIED, Job, names_under, with_more
from cyca.io.files import digest_of_bytes
from cyca.io.journal import Entry, OutputFolder, Source

log = logging.getLogger(__name__)


class Leftovers:
    def __init__(self, outputs: OutputFolder, layout: Layout, jobs: Sequence[Job], extras: Sequence[Job]) -> None:
        """The jobs are those of all shards."""
        self.outputs, self.layout = outputs, layout
        self.jobs = {job.target: job for job in with_more([*jobs, *extras])}
        self.settings = {job.settings for job in with_more(jobs)}

    def check_one_maker(self) -> None:
        """Outputs of two checkpoints must not mix, be they of other shards or other sources."""
        if entry := next(self._of_other_settings(), None):
            raise CycaError(
                f"--out: {self.outputs.path(entry.out)} was made with another checkpoint or other settings. "
                "Choose another --out, or add --overwrite to redo it."
            )

    def revise_made_files(self) -> None:
        """These speak for the whole folder, and not only for this run's part of it."""
        made = {job.sample.path: job for job in self.jobs.values() if job.content is not None}
        tables = self._tables() if made else {}
        for path in made.keys() - tables.keys():
            self._check_still_described(made[path].target, made[path].settings)
        outputs = self._outputs_of([name for _, rows in tables.values() for _, name in rows]) if tables else {}
        for path in made.keys() & tables.keys() if outputs else ():
            (table, rows), job = tables[path], made[path]
            lines = sorted((turn, row, out) for row, name in rows for turn, out in enumerate(outputs.get(name, ())))
            job.content = table.with_paths((row, out) for _, row, out in lines)
            job.settings = digest_of_bytes(job.content)

    def _tables(self) -> dict[str, tuple[Table, list[tuple[int, str]]]]:
        """Each of the source's, with the names of its rows' images."""
        name_of = names_under(self.layout.root)
        if table := self.layout.table:
            root = str(table.root())
            return {
                str(table.file): (table, list(enumerate(name_of(os.path.join(root, one)) for one in table.paths())))
            }
        return {
            file.path: (inner, [(row, name_of(path)) for path, row in rows.items()])
            for file, inner, rows in self.layout.inner_tables
        }

    def _check_still_described(self, name: str, settings: str) -> None:
        """Even --overwrite may change a class list only along with all the masks."""
        if all(entry.settings == settings for entry in self.outputs.untouched(name)):
            return
        redone = {job.source.name for job in self.jobs.values() if job.source}
        roots = self._own_roots()
        for entry in self._of_other_settings():
            if entry.out not in self.jobs and not (
                entry.source and entry.source.root in roots and entry.source.name in redone
            ):
                raise CycaError(
                    f"--out: {self.outputs.path(entry.out)} was made with another checkpoint and is no part of this "
                    f"run, so a new {name} would misdescribe it. Choose another --out, or remove the old outputs."
                )

    def _outputs_of(self, names: list[str]) -> dict[str, list[str]]:
        """Of each source, this run's and earlier ones: the original, then the copies. Empty if there are no earlier."""
        if not (earlier := list(self._own())):
            return {}
        name_of, by_stem = names_under(self.layout.root), {os.path.splitext(name)[0]: name for name in names}
        found: dict[str, list[tuple[bool, int, str]]] = {}
        for job in self.jobs.values():
            found.setdefault(name_of(job.sample.path), []).append((job.settings != COPIED, len(job.target), job.target))
        redone = set(found)
        for entry, source in earlier:
            name = source.name if source else by_stem.get(os.path.splitext(entry.out)[0], "")
            name = name or name_of(str((entry.facts or {}).get("src")))
            if name not in redone or not self._is_other(entry):
                found.setdefault(name, []).append((entry.settings != COPIED, len(entry.out), entry.out))
        return {name: [out for *_, out in sorted(outs)] for name, outs in found.items()}

    def tidy(self, finished: Sequence[Job], overwrite: bool, speaks: bool) -> int:
        """Remove what the finished jobs have replaced, and return how many.

        Only a whole job `speaks` of what stays, since another shard may yet replace it.
        """
        if self.outputs.entries.keys() <= self.jobs.keys():
            return 0
        self.outputs.catch_up()
        own = list(self._own())
        gone = {entry.out for entry, source in own if source and not os.path.lexists(source.path)}
        stale = self._replaced(own, gone, finished, overwrite)
        for name in stale:
            self.outputs.remove(name)
        if stale:
            log.info("Removed, since newer outputs replace them: %s.", self._some(stale))
        if speaks and (orphans := gone - stale):
            log.warning(
                "Kept, though their sources are gone: %s. Delete them if they are not wanted.", self._some(orphans)
            )
        if speaks and (others := {entry.out for entry in self._of_other_settings()} - self.jobs.keys() - gone):
            log.warning("Kept, though another checkpoint or other settings made them: %s.", self._some(others))
        return len(stale)

    def _replaced(
        self, own: list[tuple[Entry, Source | None]], gone: set[str], finished: Sequence[Job], overwrite: bool
    ) -> set[str]:
        redone = {job.source.name for job in finished if job.source}
        held = {entry.source_digest for job in finished if gone for entry in self.outputs.untouched(job.target)}
        moved = {
            source.name
            for entry, source in own
            if source and not source.image and entry.out in gone and entry.source_digest in held
        }
        stamps = {_unmoved(job.target, job.stamp): job.stamp for job in finished}

        def is_replaced(entry: Entry, source: Source | None) -> bool:
            if source is None:
                return stamps.get(_unmoved(entry.out, entry.source_stamp), entry.source_stamp) != entry.source_stamp
            image = source.image or source.name
            return image in moved or (image in redone and (entry.out in gone or (overwrite and self._is_other(entry))))

        return {entry.out for entry, source in own if is_replaced(entry, source)}

    def _own(self) -> Iterator[tuple[Entry, Source | None]]:
        """Untouched outputs that this run does not make, unless they are known to be of another --src."""
        names = [name for name in self.outputs.entries if name not in self.jobs]
        roots, real = self._own_roots() if names else set(), os.path.realpath(self.layout.root)
        for name in names:
            for entry in self.outputs.untouched(name)[-1:]:
                if entry.source is None or entry.source.root in roots:
                    yield entry, entry.source and entry.source._replace(root=real)

    def _own_roots(self) -> set[str]:
        """The source's folder, and the places that it or the output folder has been moved from."""
        roots = {
            entry.source.root
            for job in self.jobs.values()
            if job.done
            for entry in self.outputs.entries.get(job.target, ())
            if entry.source
        }
        return {root for root in roots if not os.path.exists(root)} | {os.path.realpath(self.layout.root)}

    def _is_other(self, entry: Entry) -> bool:
        """Copies, and files such as tables whose settings are their own digest, have no checkpoint."""
        return entry.settings not in (COPIED, entry.digest) and entry.settings not in self.settings

    def _of_other_settings(self) -> Iterator[Entry]:
        for name, entries in self.outputs.entries.items():
            if any(map(self._is_other, entries)) and (now := self.outputs.untouched(name)):
                yield from now[-1:] if all(map(self._is_other, now)) else ()

    def _some(self, names: set[str]) -> str:
        shown = ", ".join(map(self.outputs.path, sorted(names)[:3]))
        return shown + f" and {len(names) - 3} more" * (len(names) > 3)


def _unmoved(target: str, stamp: str) -> tuple[str, ...]:
    """For entries that name no source: what a move to another folder keeps, which is all but the change time."""
    parts = stamp.split(":")
    return os.path.basename(target), *parts[:2], *parts[3:]
