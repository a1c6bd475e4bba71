"""One episode's messages. They only grow, so that providers can reuse their prefix, until there are too many images."""

from trinity.core.model import Message, Reply

DEFAULT_MAX_IMAGES = 16
_LEFT_OUT = "(An image is no longer shown.)"


class Conversation:
    def __init__(self, max_images: int | None) -> None:
        self._most = max_images or DEFAULT_MAX_IMAGES
        self.messages: list[Message] = []

    def say(self, text: str, *images: bytes) -> None:
        """What follows a tool call is its result."""
        call = self.messages[-1].tool_call if self.messages else None
        if images and sum(len(message.images) for message in self.messages) + len(images) > self._most:
            self._keep_images(max(self._most // 2 - len(images), 0))
        self.messages.append(Message(role="user", text=text, images=images, result_of=call.id if call else None))

    def hear(self, reply: Reply) -> None:
        self.messages.append(
            Message(role="assistant", text=reply.text, thinking=reply.thinking, tool_call=reply.tool_call)
        )

    def _keep_images(self, room: int) -> None:
        """Half go at once, since each cut costs the cache. Thinking is valid only after an unchanged history."""
        for place, message in reversed([*enumerate(self.messages)]):
            gone = max(len(message.images) - room, 0)
            room -= len(message.images) - gone
            changes = {"images": message.images[gone:], "text": "\n".join([*[_LEFT_OUT] * gone, message.text])}
            unsigned = tuple(block for block in message.thinking if "type" not in block)
            self.messages[place] = message.model_copy(update=changes | {"thinking": unsigned})
