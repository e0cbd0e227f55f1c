"""Transcribes whole files on the CPU with a Parakeet model, by turns with seqtrain and with `transformers`.

Run `python scripts/benchmark/transcription.py DATA`. Times include reading the file, and exclude loading the model.
"""

import argparse
import time

import torch
from transformers import AutoModelForTDT, AutoProcessor

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.data.utterance import Utterance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--checkpoint", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--files", type=int, default=6)
    arguments = parser.parse_args()

    recognizer = seqtrain.load(arguments.checkpoint, device="cpu")
    model, processor = (kind.from_pretrained(arguments.checkpoint) for kind in (AutoModelForTDT, AutoProcessor))
    rate = recognizer.model.sample_rate

    def theirs(utterance: Utterance) -> str:
        sequences = model.generate(**processor([utterance.read(rate)], sampling_rate=rate)).sequences
        return " ".join(processor.batch_decode(sequences, skip_special_tokens=True)[0].split())

    libraries = {"seqtrain": recognizer.transcribe, "transformers": theirs}
    utterances = read_corpus(arguments.data, need_text=False)[: arguments.files]
    for transcribe in libraries.values():
        transcribe(min(utterances, key=lambda utterance: utterance.duration))
    spent, same = {name: torch.zeros(2, dtype=torch.float64) for name in libraries}, 0
    for utterance in utterances:
        texts = set()
        for name, transcribe in libraries.items():
            wall, processor_time = time.perf_counter(), time.process_time()
            texts.add(transcribe(utterance))
            spent[name] += torch.tensor([time.perf_counter() - wall, time.process_time() - processor_time])
        same += len(texts) == 1

    seconds = sum(utterance.duration for utterance in utterances)
    print(f"{seconds:.0f} s of audio, {torch.get_num_threads()} threads; {same} of {len(utterances)} texts agree\n")
    print("| Per second of audio | Wall clock | Processor time |\n|---|---|---|")
    for name, times in spent.items():
        print("| {} | {:.3f} s | {:.3f} s |".format(name, *times / seconds))


if __name__ == "__main__":
    main()
