"""Compiles a whole piper voice once, and speaks a text into a WAV file.

The voice (64 MB) is downloaded from Hugging Face. Each sentence is also spoken without noise by
both engines, to compare our waveform and our time with ONNX Runtime's.
"""

import argparse
import functools
import json
import statistics
import sys
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import tvm_ext

REPOSITORY, VOICE = "rhasspy/piper-voices", "en_US-ljspeech-medium"
TEXT = (
    "Hello world. This voice was compiled once, for every length. A transposed convolution turns "
    "each frame into two hundred and fifty six samples of sound."
)
# Of a full swing. A last-place change of the weights can move a sample by nearly a thousandth.
TOLERANCE = 5e-3
PAUSE_SECONDS = 0.2
WITHOUT_NOISE = (0, 1, 0)

Feeds = dict[str, np.ndarray]


def voice_files(voice: str) -> tuple[Path, Path]:
    """The model and its settings, for a file's path or the name of a published voice."""
    if voice.endswith(".onnx"):
        return Path(voice), Path(f"{voice}.json")
    if voice.count("-") != 2:
        sys.exit(f"a voice is an .onnx file or a name like {VOICE}, not {voice!r}")
    remote = f"{voice.partition('_')[0]}/{voice.replace('-', '/')}/{voice}.onnx"
    model, settings = (hf_hub_download(REPOSITORY, name) for name in (remote, f"{remote}.json"))
    return Path(model), Path(settings)


def sentences(text: str, settings: dict[str, Any]) -> Iterator[Feeds]:
    """The voice's inputs for each sentence."""
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    speaker = {"sid": np.zeros(1, np.int64)} if settings["num_speakers"] > 1 else {}
    for phonemes in EspeakPhonemizer().phonemize(settings["espeak"]["voice"], text):
        ids = phonemes_to_ids(phonemes, settings["phoneme_id_map"])
        yield {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
            **speaker,
        }


def median_ms(*engines: Callable[[], object], rounds: int = 5) -> list[float]:
    """The engines take turns, with a pause in which the other's threads stop spinning."""
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for engine, taken in zip(engines, times):
            time.sleep(0.2)
            engine()
            for _ in range(3):
                start = time.perf_counter()
                engine()
                taken.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(taken) for taken in times]


def write_speech(path: Path, waveforms: Sequence[np.ndarray], rate: int) -> None:
    pause = np.zeros(round(PAUSE_SECONDS * rate))
    samples = np.concatenate([part for x in waveforms for part in (x.ravel(), pause)])
    with path.open("wb") as stream, wave.open(stream, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * np.iinfo(np.int16).max).astype("<i2").tobytes())
    print(f"wrote {samples.size / rate:.1f} s of speech to {path}\n")


def compare(model: tvm_ext.Model, voice: Path, inputs: Sequence[Feeds]) -> bool:
    """Prints a line for each sentence. True if all the waveforms agree."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = model.threads
    peer, errors = onnxruntime.InferenceSession(voice, options), []
    print("samples  largest error  tvm-ext ms  ONNX Runtime ms  speedup")
    for noisy in inputs:
        feeds = noisy | {"scales": np.array(WITHOUT_NOISE, np.float32)}
        engines = functools.partial(model.run, feeds), functools.partial(peer.run, None, feeds)
        ours, theirs = (engine()[0] for engine in engines)
        errors.append(np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf)
        our_ms, their_ms = median_ms(*engines)
        print(
            f"{ours.size:7}  {errors[-1]:13.1e}  {our_ms:10.1f}  "
            f"{their_ms:15.1f}  {their_ms / our_ms:6.2f}x",
            flush=True,
        )
    agreed = all(error <= TOLERANCE for error in errors)
    print(f"\nthe waveforms {'agree with' if agreed else 'DIFFER from'} ONNX Runtime's")
    return agreed


def speak(args: argparse.Namespace) -> bool:
    voice, settings_file = voice_files(args.voice)
    settings = json.loads(settings_file.read_text(encoding="utf-8"))
    inputs = list(sentences(args.text, settings))
    if not inputs:
        sys.exit("the text holds nothing to say")
    print("compiling the voice, once for every sentence ...", flush=True)
    start = time.perf_counter()
    model = tvm_ext.compile(voice)
    print(f"ready after {time.perf_counter() - start:.0f} s; running on {model.threads} threads")
    waveforms = [model.run(feeds, seed=args.seed)[0] for feeds in inputs]
    write_speech(args.output, waveforms, settings["audio"]["sample_rate"])
    return compare(model, voice, inputs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT, help="what to say")
    parser.add_argument("-o", "--output", type=Path, default="speech.wav", help="the WAV file")
    parser.add_argument("--voice", default=VOICE, help=f"a name in {REPOSITORY}, or an .onnx file")
    parser.add_argument("--seed", type=int, help="repeats the noise of an earlier run")
    try:
        return 0 if speak(parser.parse_args()) else 1
    except (OSError, tvm_ext.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())
