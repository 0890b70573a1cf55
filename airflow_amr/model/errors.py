"""Errors, sorted by what the reader should do about them. Code tells them apart by type, never by text."""

import traceback


class AmrError(Exception):
    """The message names the cause and the next step, and holds no records."""


class UsageError(AmrError):
    """The job, its input or the settings are mistaken. Trying again will not help."""

    @classmethod
    def of_denial(cls, error: PermissionError) -> "UsageError":
        return cls(f"Access was denied: {error}. Give this user access to that path, or choose another.")


class ProgramError(AmrError):
    """The user's program failed."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


class AuditError(AmrError):
    """The audit did not pass, so nothing was published."""


class ProgramAtFaultError(AuditError):
    """No run of a task can be made to agree with its replay, so the program is the cause and nobody is blamed."""


class OutageError(AmrError):
    """Storage, the ledger or the cluster failed. Nobody is blamed, and trying again may help."""


class InternalError(AmrError):
    """A bug in airflow-amr or in a format's package. Nobody is blamed, and trying again will not help."""

    @classmethod
    def of(cls, error: BaseException) -> "InternalError":
        return cls(
            "This is a bug in airflow-amr, or in a package that adds a format. No worker is at fault. Please report "
            f"it with what follows.\n{''.join(traceback.format_exception(error)).rstrip()}"
        )


class InputChangedError(AmrError):
    """An input file is no longer the one that was planned."""


class DamagedError(AmrError):
    """A stored file is missing or does not match its digest. Anyone could have done that."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message)
        self.url = url


class MalformedError(AmrError):
    """Bytes that match their digest break the format's rules, so their writer is at fault."""


def require(holds: object, breach: str) -> None:
    if not holds:
        raise MalformedError(breach)


class StoppedError(AmrError):
    """Someone asked for the job to end."""

    def __init__(self, message: str = "The job was stopped.") -> None:
        super().__init__(message)
