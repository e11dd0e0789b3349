"""An exception for each error reason, below one for each gRPC code that has several."""

import re
from collections.abc import Mapping
from typing import ClassVar

from ebb.v1.feeds_pb2 import FeedGap as Gap
from ebb.v1.jobs_pb2 import Job, JobState


class Error(Exception):
    """A call has failed."""

    reason: ClassVar[str] = ""
    #: Whether the call's change may have been made all the same.
    may_have_applied = False

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.reason = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).upper()
            BY_REASON[cls.reason] = cls


BY_REASON: dict[str, type[Error]] = {}


def of_reason(reason: str, message: str) -> Error:
    return BY_REASON.get(reason, Error)(message)


class InvalidArgument(Error):
    """The request is malformed."""


class InvalidProperty(InvalidArgument): ...


class InvalidContext(InvalidArgument): ...


class LimitExceeded(InvalidArgument): ...


class ShortTtl(InvalidArgument): ...


class NotFound(Error):
    """Something that the request names does not exist. A missing key is no error."""


class UnknownType(NotFound): ...


class UnknownJob(NotFound): ...


class UnknownHold(NotFound): ...


class UnknownFeed(NotFound): ...


class UnknownPeer(NotFound): ...


class UnknownMember(NotFound): ...


class AlreadyExists(Error):
    """The name or the key is taken."""


class TypeExists(AlreadyExists): ...


class HoldExists(AlreadyExists): ...


class FeedExists(AlreadyExists): ...


class PeerExists(AlreadyExists): ...


class KeyExists(AlreadyExists): ...


class Aborted(Error):
    """Another change overtook the call."""


class Modified(Aborted): ...


class Conflict(Aborted): ...


class StaleCopy(Aborted): ...


class MissingValue(Aborted): ...


class TooLate(Aborted): ...


class FailedPrecondition(Error):
    """The cluster refuses until something else is changed."""


class ExpiryNotConfirmed(FailedPrecondition): ...


class UnknownIndex(FailedPrecondition): ...


class ReadOnlyType(FailedPrecondition): ...


class AaeOff(FailedPrecondition): ...


class JobEnded(FailedPrecondition): ...


class NoReceipt(FailedPrecondition): ...


class NoUndo(FailedPrecondition): ...


class Held(FailedPrecondition): ...


class TypeNotEmpty(FailedPrecondition): ...


class PeerConflict(FailedPrecondition): ...


class PeerRemoved(FailedPrecondition): ...


class OldCopy(FailedPrecondition): ...


class NoLedger(FailedPrecondition): ...


class WrongCluster(FailedPrecondition): ...


class OtherRelease(FailedPrecondition): ...


class ResourceExhausted(Error):
    """There is no room for the request."""


class ObjectTooLarge(ResourceExhausted): ...


class DiskFull(ResourceExhausted): ...


class Overloaded(ResourceExhausted): ...


class Unavailable(Error):
    """The cluster could not serve the call in time."""


class QuorumNotMet(Unavailable): ...


class CoverageIncomplete(Unavailable): ...


class ClockSkew(Unavailable): ...


class NotReady(Unavailable): ...


class Moved(Unavailable): ...


class PeerUnreachable(Unavailable): ...


class RepositoryUnavailable(Unavailable): ...


class NoLeader(Unavailable): ...


class Unreachable(Unavailable): ...


class NoAnswer(Unavailable): ...


class DeadlineExceeded(Unavailable): ...


class Unauthenticated(Error): ...


class PermissionDenied(Error): ...


class Corrupt(Error): ...


class Internal(Error): ...


class BatchFailed(Error):
    """Some keys of a batch have failed. The others have succeeded."""

    def __init__(self, errors: Mapping[str, Error]) -> None:
        super().__init__(errors)
        self.errors = errors
        self.may_have_applied = any(it.may_have_applied for it in errors.values())

    def __str__(self) -> str:
        key, error = next(iter(self.errors.items()))
        return f"{len(self.errors)} of the keys failed; {key!r}: {error}"


class JobFailed(Error):
    """A job has failed, or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        state = JobState.Name(self.job.state).removeprefix("JOB_STATE_").lower()
        return f"job {self.job.job_id}: {state}. {self.job.error}".strip()


class FeedGap(Error):
    """A feed has lost events before they were read."""

    def __init__(self, gap: Gap) -> None:
        super().__init__(gap)
        self.gap = gap

    def __str__(self) -> str:
        return f"events are missing, as {self.gap.reason}"
