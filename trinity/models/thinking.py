"""Room for a model's thinking, which services count against the same limit as its answer."""

from trinity.config.model import ModelConfig
from trinity.core.model import Complete, ProviderError, Reply, Request

#: The allowances that are tried in turn.
_STEPS = (0, 8192, 32_768)


class ThinkingRoom:
    """One model's allowance, on top of each request's `max_tokens`. Unless it is set, it follows the replies."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        tokens, thinks = (config.thinking_tokens, config.thinking) if config else (None, False)
        self._is_set = tokens is not None
        self.tokens = _STEPS[bool(thinks)] if tokens is None else tokens

    def widened(self, request: Request) -> Request:
        """The user's own agent keeps its own limit."""
        if request.fixed_limit or not self.tokens:
            return request
        return request.model_copy(update={"max_tokens": request.max_tokens + self.tokens})

    def notice(self, reply: Reply) -> None:
        if not self._is_set and not self.tokens and reply.shows_thinking:
            self.tokens = _STEPS[1]

    async def attempt(self, send: Complete, request: Request, sent: Request) -> Reply:
        """Send `sent`, the widened `request`. If thinking crowds out the answer, make room and raise ProviderError."""
        try:
            reply = await send(sent)
        except ProviderError as error:
            if error.kind == "starved" and not self._grow(request, sent):
                error.kind = "rejected"
            raise
        self.notice(reply)
        usage, unseen = reply.usage, not reply.as_written
        if reply.stop == "max_tokens" and (reply.shows_thinking or unseen) and self._grow(request, sent):
            raise ProviderError("starved", "the model spent max_tokens on thinking", maybe_billed=True, usage=usage)
        return reply

    def _grow(self, request: Request, sent: Request) -> bool:
        """Make more room than `sent` had, and return whether that is possible."""
        more = next((step for step in _STEPS if step > sent.max_tokens - request.max_tokens), None)
        if self._is_set or request.fixed_limit or more is None:
            return False
        self.tokens = max(self.tokens, more)
        return True
