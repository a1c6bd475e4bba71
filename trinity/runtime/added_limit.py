"""Sending an agent's request with a limit on tokens that the cap added. The agent never sees a reply that it cut."""

from trinity.core.model import Complete, ProviderError, Reply, Request

OUTGROWN = "the reply outgrew the limit that the cap added"


def notice_of(limit: int) -> str:
    return (
        f"The agent sets no limit on a reply's tokens, so the cap in dollars adds one, now {limit:,}. A reply that "
        "reaches it is asked for again with a higher one, and is never scored."
    )


async def with_added_limit(send: Complete, request: Request, limit: int) -> Reply:
    """Make one attempt. Raises a ProviderError that asks for another if the limit cut the reply off."""
    assert request.wire is not None
    try:
        reply = await send(request.model_copy(update={"wire": request.wire.model_copy(update={"added_limit": limit})}))
    except ProviderError as error:
        raise (ProviderError("starved", OUTGROWN, maybe_billed=True) if error.kind == "starved" else error) from None
    choices = (reply.origin or {}).get("choices") or ()
    cut_off = reply.stop == "max_tokens" or any(choice.get("finish_reason") == "length" for choice in choices)
    # One that ends far short of the limit met the server's own, as it would have without the cap.
    if cut_off and (reply.usage is None or reply.usage.output_tokens > limit // 2):
        raise ProviderError("starved", OUTGROWN, maybe_billed=True, usage=reply.usage)
    return reply
