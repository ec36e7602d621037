"""Programs that use a package as its own manual says, and know nothing of tvm-ext.

`python package_programs.py NAME FOLDER RESULT.npz` runs one. `speak` leaves speech in the folder.
"""

import json
import sys
from pathlib import Path

import numpy as np

TEXT = "The quick brown fox jumps over the lazy dog."


def piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(model, config), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return [next(iter(voice.synthesize(x, steady))).audio_float_array for x in (TEXT, "Hello.")]


def speak(folder):
    sound = piper(folder)[0]
    sound = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
    hiss = np.random.default_rng(0).normal(0, 1e-3, len(sound) + 32000)
    np.save(folder / "speech.npy", np.float32(0.8 * np.pad(sound, 16000) + hiss))
    return []


def kokoro(folder):
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(0).standard_normal((510, 1, 256), np.float32) / 10
    np.savez(folder / "voices.npz", af=style)
    model = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    sound, _ = Kokoro(model, str(folder / "voices.npz")).create(TEXT, "af", trim=False)
    # With a random style the waveform is chaotic, so that only its loudness can be compared.
    return [sound.reshape(-1, 600).std(1)]


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    reader, results = RapidOCR(), []
    for size, lines in (((900, 300), [TEXT, "Invoice 20417"]), ((420, 380), ["Exit", "Gate 12"])):
        image = Image.new("RGB", size, "white")
        for n, line in enumerate(lines):
            place, font = (30, 50 + 110 * n), ImageFont.load_default(36)
            ImageDraw.Draw(image).text(place, line, "black", font)
        results += zip(*reader(np.array(image))[0])
    return results


def silero(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(np.load(folder / "speech.npy"))
    spans = [[x["start"], x["end"]] for x in get_speech_timestamps(sound, model)]
    return [spans, model.audio_forward(sound, 16000), model.audio_forward(sound[::2], 8000)]


def faster_whisper(folder):
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    sound = np.load(folder / "speech.npy")
    spans = [[x["start"], x["end"]] for x in get_speech_timestamps(sound)]
    return [spans, get_vad_model()(sound[: 40 * 512])]


def openwakeword(folder):
    from openwakeword.model import Model

    np.random.seed(0)  # it fills its buffers with noise
    sound = np.int16(np.load(folder / "speech.npy") * 32767)
    model = Model(vad_threshold=0.5)
    scores = [[x[name] for name in sorted(x)] for x in model.predict_clip(sound)]
    return [scores, model.preprocessor.feature_buffer, list(model.vad.prediction_buffer)]


def magika(folder):
    from magika import Magika

    files = [Path(__file__), Path(json.__file__), folder / "speech.npy", Path(sys.executable)]
    found = Magika().identify_paths([x.resolve() for x in files])
    return [[str(x.output.label) for x in found], [x.score for x in found]]


def speechmos(folder):
    from speechmos import aecmos, dnsmos, plcmos

    np.random.seed(0)  # it draws its raters
    sound, scores = np.load(folder / "speech.npy"), []
    for part in (sound, sound[:40000]):
        echo = {"lpb": part, "mic": part / 2, "enh": part / 9}
        for found in (plcmos.run(part, 16000), dnsmos.run(part, 16000), aecmos.run(echo, 16000)):
            scores += [x for x in found.values() if isinstance(x, float | np.floating)]
    return [scores]


def export_whisper(folder):
    import functools

    import torch

    # This release of optimum was written for PyTorch's older exporter.
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    from optimum.exporters.onnx import main_export

    task = "automatic-speech-recognition-with-past"
    main_export("openai/whisper-tiny", folder / "whisper", task=task, do_validation=False)
    return []


def optimum(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor, results = AutoProcessor.from_pretrained(folder / "whisper"), []
    heard = processor(np.load(folder / "speech.npy"), sampling_rate=16000, return_tensors="pt")
    for is_bound in (False, True):
        model = ORTModelForSpeechSeq2Seq.from_pretrained(
            folder / "whisper", use_io_binding=is_bound
        )
        tokens = model.generate(heard.input_features, language="en")
        results.append(processor.batch_decode(tokens, skip_special_tokens=True))
    return results


if __name__ == "__main__":
    name, folder, result = sys.argv[1:]
    np.savez(result, *map(np.asarray, globals()[name](Path(folder))))
