"""Leaders that learn nothing, for a trained one to be measured against."""

import contextlib
import random
from collections import Counter

from trinity.core.concurrency import together
from trinity.core.data import canonical, seed_for
from trinity.core.model import Reply
from trinity.harness.teams.crew import Crew


async def alone(member: str, crew: Crew) -> Reply:
    if reply := await crew.work((1,), member):
        return reply
    if crew.service_failed:
        raise crew.failure()
    return Reply(stop="refusal")


async def drawn(seed: int, crew: Crew) -> Reply:
    rng = random.Random(seed_for(seed, [message.text for message in crew.request.messages]))
    return await crew.fall_back(0, [rng.choice(crew.roster.names)])


async def majority(crew: Crew) -> Reply:
    """The commonest valid answer. A tie goes to the strongest member."""
    replies = await together(crew.work((place,), name) for place, name in enumerate(crew.roster.names, 1))
    votes: list[tuple[str, Reply]] = []
    for reply in filter(None, replies):
        with contextlib.suppress(ValueError):
            schema = crew.request.reply_schema
            votes.append((canonical(reply.read(schema) if schema else reply.whole_text().strip()), reply))
    counts = Counter(key for key, _ in votes)
    return max(votes, key=lambda vote: counts[vote[0]])[1] if votes else await crew.fall_back(len(replies))
