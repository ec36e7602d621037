"""Compiles the HiFi-GAN decoder of a piper voice once, and speaks sentences of several lengths.

Each waveform is compared with ONNX Runtime's and both engines are timed. The voice (64 MB) is
downloaded from Hugging Face. Its text encoder, which is not what is measured, runs in ONNX Runtime.
"""

import argparse
import functools
import json
import statistics
import sys
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import tvm_ext

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LATENT = "/Mul_7_output_0"  # the decoder's input: [batch, 192, frames]
SENTENCES = Path(__file__).with_name("sentences.txt")  # in phonemes, one a line


def halves(path: str) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The voice's encoder and its decoder."""
    parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(path)))
    encoder = parts.extract_model(["input", "input_lengths", "scales"], [LATENT])
    return encoder, parts.extract_model([LATENT], ["output"])


def session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def latents(encoder: onnx.ModelProto, ids: dict[str, list[int]]) -> Iterator[np.ndarray]:
    run = session(encoder, 1).run
    for phonemes in SENTENCES.read_text(encoding="utf-8").splitlines():
        tokens = [n for symbol in f"^{phonemes}" for n in ids[symbol] + ids["_"]] + ids["$"]
        feeds = {
            "input": np.array([tokens], np.int64),
            "input_lengths": np.array([len(tokens)], np.int64),
            "scales": np.array([0, 1, 0], np.float32),  # no noise, so lengths repeat
        }
        yield run(None, feeds)[0]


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


def write_speech(path: Path, samples: np.ndarray, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for decoder.onnx and speech.wav")
    folder = parser.parse_args().keep
    try:
        voice, settings = (hf_hub_download(REPOSITORY, name) for name in (VOICE, f"{VOICE}.json"))
    except OSError as error:
        sys.exit(f"cannot download the voice from {REPOSITORY}: {error}")
    config = json.loads(Path(settings).read_text(encoding="utf-8"))
    encoder, decoder = halves(voice)

    print("compiling the decoder, once for every length ...", flush=True)
    start = time.perf_counter()
    model = tvm_ext.compile(decoder)
    model.run({LATENT: np.zeros((1, 192, 1), np.float32)})
    print(f"compiled in {time.perf_counter() - start:.0f} s; running on {model.threads} threads\n")

    peer, speech, agreed = session(decoder, model.threads), [], True
    print("frames  largest error  tvm-ext ms  ONNX Runtime ms  speedup")
    for latent in latents(encoder, config["phoneme_id_map"]):
        feeds = {LATENT: latent}
        engines = functools.partial(model.run, feeds), functools.partial(peer.run, None, feeds)
        (ours,), (theirs,) = (engine() for engine in engines)
        agreed &= np.allclose(ours, theirs, rtol=0, atol=1e-4)
        speech.append(ours.ravel())
        our_ms, their_ms = median_ms(*engines)
        print(
            f"{latent.shape[2]:6}  {np.abs(ours - theirs).max():13.1e}  {our_ms:10.1f}  "
            f"{their_ms:15.1f}  {their_ms / our_ms:6.2f}x",
            flush=True,
        )
    print(f"\nthe waveforms {'agree with' if agreed else 'DIFFER from'} ONNX Runtime's")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(decoder, folder / "decoder.onnx")
        write_speech(folder / "speech.wav", np.concatenate(speech), config["audio"]["sample_rate"])
        print(f"wrote decoder.onnx and speech.wav to {folder}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
