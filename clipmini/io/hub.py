"""Downloads from the Hugging Face Hub: retries, cleanup, and error messages chosen by exception type."""

import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from clipmini.io.cleanup import ensure_cleanup
from clipmini.io.writing import remove_path

log = logging.getLogger(__name__)
RETRY_DELAYS_SECONDS = (1, 2, 4, 8)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `ID@REVISION` into the repository id and the revision, which is None if absent."""
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def download_with_retries[Result](download: Callable[[], Result]) -> Result:
    """Call `download`, retrying after HTTP 5xx responses, which huggingface_hub does not retry for file contents."""
    with ensure_cleanup(_remove_incomplete_downloads):
        for delay in RETRY_DELAYS_SECONDS:
            try:
                return download()
            except Exception as error:
                if not (status := _find_server_error_status(error)):
                    raise
                log.warning(f"The Hub returned HTTP {status}. Retrying in {delay} s.")
                time.sleep(delay)
        return download()


def describe_download_error(error: BaseException) -> str:
    """Return the cause of a failed download and its fix, as the end of a sentence."""
    from huggingface_hub import errors

    causes = _list_causes(error)
    if any(isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT) for cause in causes):
        return "the disk is too full to download it. Free some space, or set HF_HOME to a directory on another disk."
    messages = {  # GatedRepoError is a subclass of RepositoryNotFoundError
        errors.GatedRepoError: "it is gated. Accept its terms on the Hub, then log in with `hf auth login`.",
        errors.RevisionNotFoundError: "the Hub has no such revision of it. Check ID@REVISION or --data.hub_revision.",
        errors.RepositoryNotFoundError: "it is not on the Hub. Check its spelling; if private, run `hf auth login`.",
    }
    for error_type, message in messages.items():
        if any(isinstance(cause, error_type) for cause in causes):
            return message
    if status := _find_server_error_status(error):
        return f"the Hub keeps returning HTTP {status}. Try again later."
    return f"it could not be downloaded from the Hub; a local path works too.\n({' '.join(str(error).split())[:400]})"


def _list_causes(error: BaseException | None) -> list[BaseException]:
    causes = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _find_server_error_status(error: BaseException) -> int | None:
    statuses = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in _list_causes(error))
    return next((status for status in statuses if status >= 500), None)


def _remove_incomplete_downloads() -> None:
    """Delete the `.incomplete` files and directories that this process is writing. They cannot be resumed."""
    for file in psutil.Process().open_files():
        for path in (Path(file.path), Path(file.path).parent):
            if path.suffix == ".incomplete":
                remove_path(path)
