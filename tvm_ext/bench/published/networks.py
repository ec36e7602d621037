"""The PyTorch modules of the published models that have no ONNX file."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from tvm_ext.bench.published.demucs import Demucs


class _Part(nn.Module):
    """One way to call a model, with tensors in and out."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._call(self.model, *inputs)


def encodec() -> nn.Module:
    return transformers.EncodecModel(transformers.EncodecConfig()).decoder


def demucs() -> nn.Module:
    return Demucs()


def mimi() -> nn.Module:
    model = transformers.MimiModel(transformers.MimiConfig())
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # the codebooks, which start as zeros
            buffer.normal_()
    return _Part(model, lambda model, codes: model.decode(codes).audio_values)


def hifigan() -> nn.Module:
    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())


def sam() -> nn.Module:
    config = transformers.SamMaskDecoderConfig(attn_implementation="sdpa")
    decoder = transformers.models.sam.modeling_sam.SamMaskDecoder(config)
    return _Part(decoder, lambda model, *embeddings: model(*embeddings, multimask_output=True))


def mobilenet() -> nn.Module:
    config = transformers.MobileNetV2Config(num_labels=1001)
    model = transformers.MobileNetV2ForImageClassification(config)
    return _Part(model, lambda model, image: model(image).logits)


def whisper() -> nn.Module:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return _Part(encoder, lambda model, features: model(features).last_hidden_state)


def distilgpt2() -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return _Part(model, lambda model, ids, labels: model(ids, labels=labels, use_cache=False).loss)
