"""A .qem on its way to its name: locked, written under a temporary one, journalled, and given parity."""

from collections.abc import Callable
from contextlib import suppress

from qem_dask.codecs.base import Chunk, EncodedChunk
from qem_dask.codecs.kernels import DoesNotFitError
from qem_dask.conversion.body import BodyWriter
from qem_dask.conversion.journal import EarlierWork, Heading, Journal, encoding_name
from qem_dask.conversion.parity import ParityInStep
from qem_dask.conversion.plan import Plan
from qem_dask.errors import DiskFullError, OutputError, QemError, SourceUnreadableError, WorkerError
from qem_dask.storage import system
from qem_dask.storage.output import Output, new_token, remove
from qem_dask.storage.partial import PartialFile
from qem_dask.util.timeline import stage

# After these the bytes written so far are still good. After anything else they are removed.
_WORTH_RESUMING = (KeyboardInterrupt, SystemExit, DiskFullError, SourceUnreadableError, WorkerError)


class Draft:
    """It holds the output's lock from its making until `close`."""

    def __init__(
        self, plan: Plan, output: Output, warn: Callable[[str], None], *, takes_over: bool = False
    ) -> None:
        """With `takes_over`, the lock is taken from a frozen worker of the same run, if that holds it."""
        self._plan, self._output, self._identity = plan, output, plan.identity
        self._token = new_token()
        self.path = output.partial_path(self._token)
        self.resumed_frames = 0
        self.is_doubtful = False  # the source was touched after some of the chunks were written
        self._file: PartialFile | None = None
        self._parity = ParityInStep.of(output, plan, is_asked=plan.options.parity)
        self.body = BodyWriter(plan.encoding.codec, self._store, self._parity.add if self._parity else None)
        self._journal = Journal(output, takes_over=takes_over)
        try:
            self._earlier = EarlierWork.find(self._journal, plan.identity, warn)
            if self._earlier and self._earlier.heading.encoding in map(encoding_name, plan.wider_encodings):
                raise DoesNotFitError  # as the earlier run has found
        except BaseException:
            self._journal.close(keep=True)
            raise
        self._has_work = self._earlier is not None

    def begin(self, check_running: Callable[[], None]) -> None:
        """Make the file, and put into its body whatever an earlier run has left that is still sound."""
        plan, output, earlier = self._plan, self._output, self._earlier
        # The estimate is rough, so only what surely cannot fit is refused.
        likely = min(plan.frame_bytes * plan.encoding.frames, plan.source.size)
        output.check_space(plan.body_offset + likely // 2 - (earlier.size if earlier else 0))
        old_path = earlier.usable_partial(plan.encoding) if earlier else None
        with output.writing():
            output.remove_partials(keep=old_path)

        # Without a lock, a late writer may hold the old file, so the chunks move to a new one.
        in_place = old_path is not None and self._journal.is_exclusive
        self._file = None if in_place else self._open(create=True)
        kept = []
        for encoded in earlier.read_back(old_path, plan) if earlier and old_path else ():
            check_running()
            chunk = self.body.append(encoded, is_stored=True)
            if self._file:
                self._file.append(encoded.data, plan.body_offset + chunk.offset)
            kept.append(encoded._replace(data=None))
        if old_path and in_place:
            # Some mounts lock within one host only. A rival on another must find nothing to publish.
            with output.writing():
                system.replace(old_path, self.path)
        self._file = self._file or self._open(create=False)

        if earlier and kept and self._identity and earlier.heading.identity != self._identity:
            self.is_doubtful, self._identity = True, self._identity.split()[0]  # for any later run too
        self._journal.begin(Heading(self._identity or "", encoding_name(plan.encoding), self._token), kept)
        self._has_work, self.resumed_frames = bool(kept), self.body.frames
        self._file.truncate(plan.body_offset + self.body.size)
        if old_path:
            remove(old_path)

    def seal(self, header: bytes) -> None:
        """Write the header, last, and make the whole file durable."""
        assert self._file
        with stage("sync"):
            self._file.write(header, 0)
            self._file.sync()
            self._file.close()
            if self._parity:
                self._parity.seal(header, self.path)

    def check_not_taken_over(self) -> None:
        if not (self.path.exists() and self._journal.is_ours):
            raise OutputError(
                f"{self.path} was removed, perhaps by another run with the same output. Run again."
            )

    def publish(self, output: Output) -> None:
        """Give the sealed file its name, which may be another one in the same folder."""
        self.check_not_taken_over()
        output.publish(self.path)
        if self._parity:
            self._parity.publish(output.path)

    def close(self, cause: type[BaseException] | None = None) -> str | None:
        """Unlock the output. If `cause` leaves work that can be resumed, keep that, and return how to."""
        self.body.close()
        if self._parity:
            self._parity.close()
        is_resumable = cause is not None and issubclass(cause, _WORTH_RESUMING)
        keep = is_resumable and self._has_work and self._identity is not None
        if self._file:
            with suppress(QemError):
                self._file.close()
            if not keep:
                remove(self.path)
        # Where there are no locks, any other partial file may be that of a run that took over.
        if not keep and self._journal.is_locked and self._journal.is_ours:
            with suppress(OSError):
                self._output.remove_partials()
        self._journal.close(keep=keep)
        if not keep:
            return None
        return (
            f"Run the same command again to resume. To discard the work instead, delete "
            f"{self._journal.path} and {self._output.partial_path('*').name}."
        )

    def _open(self, *, create: bool) -> PartialFile:
        # What is verified afterwards must leave the page cache, which costs no time behind the writer.
        return PartialFile(self._output, self.path, create=create, keep_cached=not self._plan.options.verify)

    def _store(self, encoded: EncodedChunk, chunk: Chunk) -> None:
        assert self._file
        self._file.append(encoded.data, self._plan.body_offset + chunk.offset)
        self._journal.record(encoded)
        self._has_work = True
