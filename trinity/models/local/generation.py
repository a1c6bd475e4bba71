"""From a request to tokens, and from tokens to a reply that fits the request's schema."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from PIL import Image

from trinity.core.data import JsonObject, sha256
from trinity.core.messages import Text
from trinity.core.model import ProviderError, Reply, Request, Usage

VISION_FAMILIES = ("idefics3", "smolvlm")
_IMAGE_FRAME = "<fake_token_around_image><global-img><image><fake_token_around_image>"
_IMAGES_CACHED = 256


class ImageEncoder:
    """Images for a model of the SmolVLM family. Each is scaled to one square, and is not cut into tiles.

    In a prompt, an image is a run of negative token numbers made from its hash, so equal images share a prefix.
    """

    def __init__(self, network: Any) -> None:
        self._network, self._token = network, network.config.image_token_id
        self._length: int = network.model.image_seq_len
        self._features = lru_cache(_IMAGES_CACHED)(self._encode)

    def expand(self, tokens: list[int], images: Sequence[bytes]) -> tuple[list[int], dict[int, bytes]]:
        """Replace each image token by its image's run of tokens. Also return the images by their numbers."""
        numbers = [_image_number(image) for image in images]
        runs = (range(-number * self._length, -(number + 1) * self._length, -1) for number in numbers)
        expanded = [each for token in tokens for each in (next(runs) if token == self._token else [token])]
        return expanded, dict(zip(numbers, images, strict=True))

    def embed(self, tokens: list[int], images: Mapping[int, bytes]) -> torch.Tensor:
        text_tokens = torch.tensor([max(token, 0) for token in tokens], device=self._network.device)
        rows: torch.Tensor = self._network.get_input_embeddings()(text_tokens)
        for row, token in enumerate(tokens):
            if token < 0:
                number, place = divmod(-token, self._length)
                rows[row] = self._features(images[number])[place]
        return rows

    def _encode(self, image: bytes) -> torch.Tensor:
        side = self._network.config.vision_config.image_size
        picture = Image.open(io.BytesIO(image)).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        pixels = numpy.asarray(on_white.resize((side, side), Image.Resampling.LANCZOS), numpy.float32) / 127.5 - 1
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None, None].to(self._network.device)
        features: torch.Tensor = self._network.model.get_image_features(batch).pooler_output[0]
        return features


def _image_number(image: bytes) -> int:
    """Return a positive number for an image. One that cannot be decoded is refused now, and not in a shared pass."""
    try:
        Image.open(io.BytesIO(image)).load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ProviderError("rejected", f"an image cannot be decoded: {type(error).__name__}") from None
    return int(sha256(image)[:24], 16) + 1


class Vocabulary:
    """The tokenizer, as both transformers and the grammar engine see it."""

    def __init__(self, tokenizer: Any, size: int, image_encoder: ImageEncoder | None, stops: list[int]) -> None:
        self._tokenizer, self._image_encoder = tokenizer, image_encoder
        self.grammar_tokenizer: LLTokenizer = from_tokenizer(tokenizer, n_vocab=size)
        self.stop_tokens: set[int] = {tokenizer.eos_token_id, *stops}
        added = tokenizer.added_tokens_decoder.values()
        self._control_tokens = [token.content for token in added if token.special and len(token.content) > 1]

    def prompt(self, request: Request) -> tuple[list[int], dict[int, bytes]]:
        """Return the prompt's tokens, and the images that its negative tokens stand for."""
        turns = [("system", request.system, 0)] if request.system else []
        turns += [(message.role, message.text, len(message.images)) for message in request.messages]
        chat = [{"role": role, "content": self._content(text, images)} for role, text, images in turns]
        text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        if self._image_encoder is None:
            return self._tokenizer.encode(text, add_special_tokens=False), {}
        tokens = self._tokenizer.encode(text.replace("<image>", _IMAGE_FRAME), add_special_tokens=False)
        return self._image_encoder.expand(tokens, [image for message in request.messages for image in message.images])

    def matcher(self, schema: JsonObject) -> LLMatcher:
        """Return a matcher that allows only JSON in `schema`."""
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        if (matcher := LLMatcher(self.grammar_tokenizer, grammar, log_level=0)).is_error():
            raise ProviderError("rejected", f"the schema cannot guide decoding: {matcher.get_error()}")
        return matcher

    def _content(self, text: str, images: int) -> object:
        # The chat format's control tokens are broken up, so that an observation cannot end its own turn.
        for token in self._control_tokens:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        if self._image_encoder:
            return [*[{"type": "image"}] * images, {"type": "text", "text": text}]
        if images:
            example = "HuggingFaceTB/SmolVLM-256M-Instruct"
            raise ProviderError("fatal", f"it reads no images; use one that does, such as {example}")
        return text


@dataclass(eq=False)
class TokenSequence(ABC):
    """Tokens that the engine is working through."""

    tokens: list[int]
    images: dict[int, bytes] = field(default_factory=dict)
    prompt_length: int = 0
    #: The slots of the tokens that have been computed.
    path: list[int] = field(default_factory=list)
    #: How many of the prompt's tokens were found in the cache.
    reused: int = 0

    @property
    @abstractmethod
    def finished(self) -> bool: ...


class Generation(TokenSequence):
    """One reply being written. It is held to its schema token by token."""

    def __init__(self, request: Request, vocabulary: Vocabulary, context: int) -> None:
        tokens, images = vocabulary.prompt(request)
        if len(tokens) >= context:
            raise ProviderError("rejected", f"a prompt of {len(tokens)} tokens overflows the context, {context}")
        super().__init__(tokens, images, prompt_length=len(tokens))
        self._vocabulary, self._limit = vocabulary, min(len(tokens) + request.max_tokens, context)
        self._matcher = None if request.reply_schema is None else vocabulary.matcher(request.reply_schema)
        self._ended = False
        self._append_forced()

    @property
    def finished(self) -> bool:
        return self._ended or len(self.tokens) >= self._limit

    def allowed_tokens(self) -> torch.Tensor | None:
        """Return a byte for each token, which is 0 if the schema forbids it next. None if there is no schema."""
        if self._matcher is None:
            return None
        return torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)

    def append(self, token: int) -> None:
        if token in self._vocabulary.stop_tokens:
            self._ended = True
            return
        self.tokens.append(token)
        if self._matcher is not None:
            self._matcher.consume_token(token)
            self._append_forced()

    def _append_forced(self) -> None:
        """Append the tokens that the schema forces, which need no forward pass of their own."""
        if self._matcher is not None:
            forced = self._matcher.compute_ff_tokens()[: self._limit - len(self.tokens)]
            self._matcher.consume_tokens(forced)
            self.tokens += forced
            self._ended = self._matcher.is_stopped()

    def result(self) -> Reply:
        written = self.tokens[self.prompt_length :]
        return Reply(
            parts=(Text(text=self._vocabulary.grammar_tokenizer.decode_str(written)),),
            stop="end" if self._ended else "max_tokens",
            usage=Usage(
                input_tokens=self.prompt_length,
                output_tokens=len(written),
                cache_read_tokens=min(self.reused, self.prompt_length),
            ),
        )
