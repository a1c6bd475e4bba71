"""Error handling shared by the HTTP providers."""

import math
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

import httpx2

from trinity.core.errors import TrinityError
from trinity.core.model import ProviderError
from trinity.core.secrets import without_secrets
from trinity.core.text import clip, one_line
from trinity.models.wire.dialect import FailedReply


def redact(text: str, key: str | None) -> str:
    """Make a server's message safe to log, since some servers echo the key that they refuse."""
    return clip(one_line(without_secrets(text.replace(key, "[key]") if key else text)), 400)


def status_error(status: int, headers: Mapping[str, str], body: str, key: str | None) -> ProviderError:
    error = _classified(status, headers, body, key)
    error.status, error.body = status, without_secrets(body.replace(key, "[key]") if key else body)
    return error


def _classified(status: int, headers: Mapping[str, str], body: str, key: str | None) -> ProviderError:
    message = f"HTTP {status}: {redact(body, key)}"
    if status == 429 and "insufficient_quota" in body:
        return ProviderError("fatal", f"{message} (the account's quota is used up, and waiting will not mend that)")
    if status in (429, 529):
        return ProviderError("throttled", message, retry_after=retry_after(headers))
    if status in (408, 409) or status >= 500:
        # A gateway that gave up waiting does not know what the model behind it did.
        return ProviderError("transient", message, retry_after=retry_after(headers), maybe_billed=status == 504)
    if status in (401, 403) and key is None:
        message += (
            " (no API key was sent: a server at an address of your own gets only the key that the model's api_key_env "
            "names, or TRINITY_API_KEY if its address is TRINITY_BASE_URL)"
        )
    if status == 404:
        message += " (check the model's name, and the path of base_url: for chat completions it mostly ends in /v1)"
    return ProviderError("rejected" if status in (400, 413, 422) else "fatal", message)


def transport_error(error: BaseException, key: str | None, *, never_sent: bool) -> ProviderError:
    said = str(error) or ("no answer within timeout_seconds" if isinstance(error, TimeoutError) else "no detail")
    return ProviderError("transient", redact(f"{type(error).__name__}: {said}", key), maybe_billed=not never_sent)


def broken_reply(problem: str, key: str | None) -> ProviderError:
    return ProviderError("transient", redact(problem, key), maybe_billed=True)


def failed_reply(failure: FailedReply, key: str | None) -> ProviderError:
    """An error inside a 200 counts as the status that it names. The tokens of such a reply are billed."""
    error = status_error(failure.status or 502, {}, str(failure), key)
    if not failure.status:
        error = broken_reply(f"the service gave up on its reply: {failure}", key)
    error.usage, error.maybe_billed = failure.usage, error.maybe_billed or failure.usage is not None
    return error


def require_reachable(url: str, setting: str = "base_url") -> None:
    """Raise unless the URL gives any response. The request carries no key and asks for no work."""
    try:
        httpx2.head(url, timeout=10)
    except httpx2.HTTPError as error:
        raise TrinityError(f"{url} does not answer ({error}). Start the server, or mend {setting}.") from None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds to wait. The header holds either a number of seconds or a date."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None
