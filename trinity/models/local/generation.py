"""One reply being written: greedy, and held to its schema token by token."""

import io
from collections.abc import Mapping, Sequence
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

FAMILIES = ("idefics3", "smolvlm")
PLACE = "<image>"
_IMAGES_KEPT = 256


class ImageEncoder:
    """An image is scaled to one square of the encoder's size, and is not cut into tiles."""

    def __init__(self, network: Any) -> None:
        self._network, self._token = network, network.config.image_token_id
        self._length: int = network.model.image_seq_len
        self._features = lru_cache(_IMAGES_KEPT)(self._encode)

    @staticmethod
    def framed(prompt: str) -> str:
        return prompt.replace(PLACE, f"<fake_token_around_image><global-img>{PLACE}<fake_token_around_image>")

    def spread(self, tokens: list[int], images: Sequence[bytes]) -> tuple[list[int], dict[int, bytes]]:
        """Expand each image token into negative placeholders. Also return the images by placeholder number."""
        numbers = [_number(image) for image in images]
        runs = (range(-number * self._length, -(number + 1) * self._length, -1) for number in numbers)
        spread = [each for token in tokens for each in (next(runs) if token == self._token else [token])]
        return spread, dict(zip(numbers, images, strict=True))

    def embed(self, tokens: list[int], images: Mapping[int, bytes]) -> torch.Tensor:
        plain = torch.tensor([max(token, 0) for token in tokens], device=self._network.device)
        rows: torch.Tensor = self._network.get_input_embeddings()(plain)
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


def _number(image: bytes) -> int:
    try:
        Image.open(io.BytesIO(image)).load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ProviderError("rejected", f"an image cannot be decoded: {type(error).__name__}") from None
    return int(sha256(image)[:24], 16) + 1


class Vocabulary:
    """The tokenizer, as both transformers and the grammar engine see it."""

    def __init__(self, tokenizer: Any, size: int, image_encoder: ImageEncoder | None, stops: list[int]) -> None:
        self._tokenizer, self._image_encoder = tokenizer, image_encoder
        self.guide: LLTokenizer = from_tokenizer(tokenizer, n_vocab=size)
        self.ends: set[int] = {tokenizer.eos_token_id, *stops}
        added = tokenizer.added_tokens_decoder.values()
        self._control = [token.content for token in added if token.special and len(token.content) > 1]

    def prompt(self, request: Request) -> tuple[list[int], dict[int, bytes]]:
        """Return the prompt's tokens, and the images that its placeholder tokens stand for."""
        turns = [("system", request.system, 0)] if request.system else []
        turns += [(message.role, message.text, len(message.images)) for message in request.messages]
        chat = [{"role": role, "content": self._content(text, images)} for role, text, images in turns]
        text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        tokens = list(
            self._tokenizer.encode(
                self._image_encoder.framed(text) if self._image_encoder else text, add_special_tokens=False
            )
        )
        images = [image for message in request.messages for image in message.images]
        return self._image_encoder.spread(tokens, images) if self._image_encoder else (tokens, {})

    def _content(self, text: str, images: int) -> object:
        if self._image_encoder:
            return [*[{"type": "image"}] * images, {"type": "text", "text": self._as_text(text)}]
        if images:
            raise ProviderError(
                "fatal", "it reads no images; use one that does, such as HuggingFaceTB/SmolVLM-256M-Instruct"
            )
        return self._as_text(text)

    def _as_text(self, text: str) -> str:
        """Break up the chat format's control tokens, so that an observation cannot end its own turn."""
        for token in self._control:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text

    def matcher(self, schema: JsonObject) -> LLMatcher:
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
        matcher = LLMatcher(self.guide, LLMatcher.grammar_from_json_schema(schema, defaults=layout), log_level=0)
        if matcher.is_error():
            raise ProviderError("rejected", f"the schema cannot guide decoding: {matcher.get_error()}")
        return matcher


class Generation:
    def __init__(self, request: Request, vocabulary: Vocabulary, context: int) -> None:
        self._vocabulary = vocabulary
        self.tokens, self.images = vocabulary.prompt(request)
        self.prompt_length = len(self.tokens)
        if self.prompt_length >= context:
            raise ProviderError("rejected", f"a prompt of {self.prompt_length} tokens overflows the context, {context}")
        self._limit = min(self.prompt_length + request.max_tokens, context)
        self._matcher = None if request.reply_schema is None else vocabulary.matcher(request.reply_schema)
        self._ended = False
        #: The slots of the tokens whose keys and values are known.
        self.path: list[int] = []
        self.reused = 0
        self._take_forced()

    @property
    def finished(self) -> bool:
        return self._ended or len(self.tokens) >= self._limit

    def choose(self, logits: torch.Tensor) -> None:
        """Take the likeliest token that the schema allows."""
        if self._matcher is not None:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: len(logits)] == 0, float("-inf"))
        token = int(logits.argmax())
        if token in self._vocabulary.ends:
            self._ended = True
            return
        self.tokens.append(token)
        if self._matcher is not None:
            self._matcher.consume_token(token)
            self._take_forced()

    def _take_forced(self) -> None:
        """Append the tokens that the schema forces, which need no forward pass of their own."""
        if self._matcher is not None:
            forced = self._matcher.compute_ff_tokens()[: self._limit - len(self.tokens)]
            self._matcher.consume_tokens(forced)
            self.tokens += forced
            self._ended = self._matcher.is_stopped()

    def result(self) -> Reply:
        written = self.tokens[self.prompt_length :]
        return Reply(
            parts=(Text(text=self._vocabulary.guide.decode_str(written)),),
            stop="end" if self._ended else "max_tokens",
            usage=Usage(
                input_tokens=self.prompt_length,
                output_tokens=len(written),
                cache_read_tokens=min(self.reused, self.prompt_length),
            ),
        )
