"""Loading a model in the form that is fastest on this machine."""

import ctypes
import sys
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from trinity.models.local import attention
from trinity.models.local.generation import VISION_FAMILIES


def load(name: str, adapter: bytes | None = None, *, packed: bool = True) -> tuple[Any, Any]:
    """Load a network and its tokenizer from the model hub or a folder. `adapter` is safetensors of LoRA factors."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device, dtype = hardware()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template is None:
        raise ValueError("it has no chat template; use an instruction-tuned model")
    has_vision = transformers.AutoConfig.from_pretrained(name).model_type in VISION_FAMILIES
    loader = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    implementation = {"text_config": attention.NAME, "vision_config": "sdpa"} if has_vision else attention.NAME
    network: Any = loader.from_pretrained(name, dtype=dtype, attn_implementation=implementation, use_safetensors=True)
    kinds = set(getattr(network.config, "layer_types", None) or ())
    if not network.is_backend_compatible() or kinds - {"attention", "full_attention", "sliding_attention"}:
        raise ValueError("its architecture is not a plain decoder; serve it and use the openai provider")
    network = network.to(device).eval().requires_grad_(False)
    if adapter is not None:
        _merge(network, safetensors.torch.load(adapter))
    if packed and device == "cpu" and dtype == torch.float32 and _can_pack():
        _pack(network.base_model)
    return network, tokenizer


def _merge(network: nn.Module, factors: dict[str, Tensor]) -> None:
    for layer in {name.rpartition(".")[0] for name in factors}:
        weight = network.get_parameter(f"{layer}.weight")
        weight.add_((factors[f"{layer}.up"] @ factors[f"{layer}.down"]).to(weight))


def hardware() -> tuple[str, torch.dtype]:
    """Return the device to compute on, and the number format that is fastest there."""
    if torch.cuda.is_available():
        return "cuda", torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    # Emulated bfloat16 is several times slower than float32.
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "cpu", torch.bfloat16 if native else torch.float32


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, instead of on every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 64)
        self._bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")
        return outputs


def _can_pack() -> bool:
    """Whether oneDNN packing works here. Its operators are private to torch and missing from some builds."""
    layer, inputs = nn.Linear(8, 8).requires_grad_(False), torch.ones(1, 2, 8)
    try:
        return torch.allclose(_PackedLinear(layer)(inputs), layer(inputs), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False


def _pack(module: nn.Module) -> None:
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if type(child) is nn.Linear:
            setattr(module, name, _PackedLinear(child))
        else:
            _pack(child)
    _release_memory()


def _release_memory() -> None:
    """Hand the replaced weights back to the system, which glibc would otherwise keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
