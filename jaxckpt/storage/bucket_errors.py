"""What obstore's errors mean. It gives the status and the service's reply only in their text."""

import re

from jaxckpt.storage.obstore_runtime import import_obstore
from jaxckpt.text import printable

_STATUS = re.compile(r"status code: (\d{3})")
_WORTH_RETRYING = (408, 429)
_BUSY = re.compile("ConditionalRequestConflict|OperationAborted|RequestTimeout<")
"""S3 answers 409 while another create-if-absent is under way, and 400 to a slow sender."""
_EXPIRED = re.compile("ExpiredToken|TokenRefreshRequired|ExpiredAuthenticationToken")


def status_of(error: Exception) -> int | None:
    """Returns the status of the HTTP reply, if there was one."""
    if isinstance(error, FileNotFoundError):
        return 404
    found = _STATUS.findall(str(error).partition("\n")[0])
    return int(found[-1]) if found else None


def may_pass(error: Exception) -> bool:
    """Whether the same request may work if it is sent again."""
    status, errors = status_of(error), import_obstore().exceptions
    if status is None:
        # With no reply, "unauthenticated" is the failure of a function that provides credentials.
        kinds = (errors.GenericError, errors.UnauthenticatedError)
        return isinstance(error, kinds) and "BareRedirect" not in str(error)
    if status >= 500:
        return status != 501
    return status in _WORTH_RETRYING or bool(_BUSY.search(str(error)))


def says_expired(error: Exception) -> bool:
    """Whether the service says that the request's token has expired."""
    return status_of(error) in (400, 401, 403) and bool(_EXPIRED.search(str(error)))


def hints_at_expiry(error: Exception) -> bool:
    """Whether an expired token gets this reply, as other mistakes do.

    Google and Azure answer 401. S3 answers 400, and a reply to HEAD has no body that says why.
    """
    status = status_of(error)
    return status == 401 or (status == 400 and "Error performing HEAD" in str(error))


def lacks_identity(error: Exception) -> bool:
    """Whether obstore could not get Google's token."""
    return "Error performing token request" in str(error)


def summary(error: Exception) -> str:
    """One line. The body of a reply can repeat the request's keys and signature, so not that."""
    text, _, details = str(error).partition("\n\nDebug source:")
    line = text.partition("\n")[0].partition(": <")[0]
    line = re.sub(r"^.*?(?=Error performing [A-Z]+ )", "", line)
    causes = re.findall(r"<(?:Code|Message)>([^<\n]*)", text)
    causes = causes or re.findall(r'message: "(.*)"|(TimedOut)', details)[-1:]
    if "BareRedirect" in details:
        causes = ["Set AWS_REGION to the bucket's region"]
    reason = ". ".join(part.strip(" .:") for part in [line, *map("".join, causes)])
    return printable(reason) + "."
