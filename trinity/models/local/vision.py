"""Images for a model of the SmolVLM family. Each becomes a run of made-up tokens, so that prefixes are still shared."""

import io
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy
import torch
from PIL import Image

from trinity.core.data import sha256
from trinity.core.model import ProviderError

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
