"""Transcribes a WAV file, such as the one that speak.py writes, with Whisper.

The model (150 MB) is downloaded from Hugging Face, and exported as an encoder and a decoder. The
decoder runs once for each token, and its cache stays inside a `State`. It needs `tvm-ext[models]`.
"""

import argparse
import sys
import tempfile
import time
import warnings
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import tvm_ext

RATE, WINDOW_SECONDS = 16_000, 30
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
Tensors = list[torch.Tensor]


class Network(torch.nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.whisper, self.layers = whisper, whisper.model.decoder.layers

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        count = self.whisper.config.decoder_attention_heads
        return x.reshape(1, -1, count, self.whisper.config.d_model // count).transpose(1, 2)

    def keys_and_values(self, attention: Any, x: torch.Tensor) -> Tensors:
        return [self.heads(attention.k_proj(x)), self.heads(attention.v_proj(x))]


class Encoder(Network):
    def forward(self, features: torch.Tensor) -> Tensors:
        """The keys and values of the sound, for each layer of the decoder."""
        heard = self.whisper.model.encoder(features).last_hidden_state
        return [x for layer in self.layers for x in self.keys_and_values(layer.encoder_attn, heard)]


class Decoder(Network):
    def attend(self, attention: Any, x: torch.Tensor, cache: Tensors) -> torch.Tensor:
        mixed = scaled_dot_product_attention(self.heads(attention.q_proj(x)), *cache)
        return attention.out_proj(mixed.transpose(1, 2).flatten(2))

    def forward(self, token: torch.Tensor, heard: Tensors, past: Tensors) -> Tensors:
        """The next token's logits, and the cache with this token in it."""
        decoder, present = self.whisper.model.decoder, []
        x = decoder.embed_tokens(token) + decoder.embed_positions.weight[past[0].shape[2]]
        for n, layer in enumerate(self.layers):
            own, normal = slice(2 * n, 2 * n + 2), layer.self_attn_layer_norm(x)
            new = self.keys_and_values(layer.self_attn, normal)
            present += [torch.cat(pair, 2) for pair in zip(past[own], new)]
            x = x + self.attend(layer.self_attn, normal, present[own])
            x = x + self.attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), heard[own])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return [self.whisper.proj_out(decoder.layer_norm(x)), *present]


def compiled(network: Network, example: tuple[Any, ...], **names: Any) -> tvm_ext.Model:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|transformers|__main__")
        path = Path(folder) / "model.onnx"
        torch.onnx.export(network.eval(), example, path, dynamo=False, **names)
        return tvm_ext.compile(path)


@torch.no_grad()
def models_of(whisper: Any) -> tuple[tvm_ext.Model, tvm_ext.Model]:
    features = torch.zeros(1, whisper.config.num_mel_bins, 100 * WINDOW_SECONDS)
    sound = Encoder(whisper)(features)
    heard, past, present = (
        [f"{x}_{n}" for n in range(len(sound))] for x in ("heard", "past", "present")
    )
    encoder = compiled(Encoder(whisper), (features,), input_names=["features"], output_names=heard)
    return encoder, compiled(
        Decoder(whisper),
        (torch.tensor([[0]]), sound, [x[:, :, :2] for x in sound]),
        input_names=["token", *heard, *past],
        output_names=["logits", *present],
        dynamic_axes={name: {2: "tokens"} for name in past},
    )


def sound_of(path: Path) -> np.ndarray:
    """One channel, at Whisper's rate."""
    with wave.open(str(path)) as file:
        channels, width, rate, count, *_ = file.getparams()
        if width != 2 or not count:
            sys.exit(f"error: {path}: holds no samples of 16 bits")
        samples = np.frombuffer(file.readframes(count), "<i2").reshape(-1, channels).mean(1)
    length = max(1, len(samples) * RATE // rate)
    return np.fft.irfft(np.fft.rfft(samples / 2**15), length) * (RATE / rate)


def transcribe(args: argparse.Namespace) -> None:
    sound, processor = sound_of(args.file), WhisperProcessor.from_pretrained(args.model)
    whisper = WhisperForConditionalGeneration.from_pretrained(args.model, dtype=torch.float32)
    print("exporting and compiling ...", file=sys.stderr)
    encoder, decoder = models_of(whisper)
    limit, end = whisper.config.max_target_positions, processor.tokenizer.eos_token_id
    state, start = decoder.state(length=limit), time.perf_counter()
    for first in range(0, len(sound), WINDOW_SECONDS * RATE):
        features = processor(sound[first:][: WINDOW_SECONDS * RATE], sampling_rate=RATE)
        heard = encoder.run({"features": np.float32(features.input_features)})
        feeds = dict(zip(encoder.outputs, heard))
        tokens = processor.tokenizer.encode(PROMPT, add_special_tokens=False)
        state.reset()
        while tokens[-1] != end and len(tokens) < limit:
            (logits,) = state.run({"token": np.array([[tokens[state.length]]]), **feeds})
            if state.length == len(tokens):
                tokens.append(int(logits[0, 0, : end + 1].argmax()))
        print(
            processor.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            ).strip()
        )
    seconds = time.perf_counter() - start
    print(f"{len(sound) / RATE:.1f} s of sound took {seconds:.2f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default="speech.wav", help="in English")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    try:
        transcribe(parser.parse_args())
    except (OSError, EOFError, wave.Error, tvm_ext.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
