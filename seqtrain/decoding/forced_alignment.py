"""The frames on which a transducer emits a given transcript.

The lattice grows with the square of a recording's length. So a long one is aligned in sections, which meet where the
transcript agrees with what the model hears by itself.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.windows import Span, Windows
from seqtrain.decoding.words import Emission, split_words
from seqtrain.models.transducer import Transducer

_MOST_CELLS = 1 << 22
_AGREEING_WORDS = 2  # on each side of a cut
_CONTEXT_LABELS = 16


class Section(NamedTuple):
    frames: Span
    first_label: int
    last_label: int
    """Exclusive."""


class _Cut(NamedTuple):
    label: int
    """The first after the cut."""
    before: int
    after: int
    """The frames of the labels that were heard on either side."""


def rate_labels(
    model: Transducer, encoded: Tensor, labels: Sequence[int], frames: Sequence[int], context: Sequence[int] = ()
) -> list[Emission]:
    """Add durations and probabilities to labels whose frames in `encoded`, (T, dim), are known."""
    if not labels:
        return []
    heard = model.joint.encoder_projection(encoded[list(frames)])
    token_logits, duration_logits = model.joint(heard, _predicted(model, labels, context, encoded.device)[0, :-1])
    probabilities = token_logits[:, : model.blank].softmax(dim=-1, dtype=torch.float32)[range(len(labels)), labels]
    choices = model.joint.durations
    durations = [choices[index] for index in duration_logits.argmax(dim=-1).tolist()] if choices else [0] * len(labels)
    return list(map(Emission, labels, frames, durations, probabilities.tolist()))


def align_sections(
    model: Transducer, encode: Callable[[Span], Tensor], labels: Sequence[int], sections: Sequence[Section]
) -> list[Emission]:
    """The best path through each section. `encode` gives a span's frames, (T, dim)."""
    for (start, stop), first, last in sections:
        if (stop - start) * (last - first) > _MOST_CELLS:
            raise InputError(
                f"from {start * model.frame_seconds:.0f} s to {stop * model.frame_seconds:.0f} s the model hears too "
                "little of the transcript to place it; check that the text belongs to this audio"
            )
    path: list[Emission] = []
    for span, first, last in sections:
        part, context = labels[first:last], labels[max(0, first - _CONTEXT_LABELS) : first]
        encoded = encode(span)
        targets, *lengths = (torch.tensor([x], device=encoded.device) for x in (part, len(encoded), len(part)))
        inputs = model.joint.encoder_projection(encoded[None]), _predicted(model, part, context, encoded.device)
        frames = model.joint.align(*inputs, targets, *lengths)[0].tolist()
        if -1 in frames:
            seconds = f"{span.start * model.frame_seconds:.1f} s to {span.stop * model.frame_seconds:.1f} s"
            raise InputError(f"the audio from {seconds} is too short for its {len(part)} pieces of the transcript")
        earliest = path[-1].frame if path else 0  # sections share the pause between them
        rated = rate_labels(model, encoded, part, frames, context)
        path += [emission._replace(frame=max(earliest, span.start + emission.frame)) for emission in rated]
    return path


def plan_sections(
    words: Sequence[Sequence[int]], heard: Sequence[Emission], tokenizer: Tokenizer, frames: int, windows: Windows
) -> list[Section]:
    """Sections for the labels of `words`. Where the model's own path `heard` allows, each fits in one window."""
    cuts = list(_agreed_cuts(words, split_words(heard, tokenizer), tokenizer))
    reach, margin = windows.size - windows.overlap, windows.overlap // 2
    sections, start, first_label, passed = [], 0, 0, 0
    while frames - start > reach and passed < len(cuts):
        near, far = (
            bisect.bisect_left(cuts, start + x, passed, key=lambda cut: cut.after) for x in (reach // 2, reach)
        )
        choices = range(near, far) or [max(passed, far - 1)]
        chosen = max(choices, key=lambda index: cuts[index].after - cuts[index].before)
        label, before, after = cuts[chosen]
        sections.append(Section(Span(start, min(after + 1, before + margin)), first_label, label))
        start, first_label, passed = max(before + 1, after - margin), label, chosen + 1
    return [*sections, Section(Span(start, frames), first_label, sum(map(len, words)))]


def _agreed_cuts(
    words: Sequence[Sequence[int]], heard: Sequence[Sequence[Emission]], tokenizer: Tokenizer
) -> Iterator[_Cut]:
    def plain(labels: Sequence[int]) -> str:
        return "".join(filter(str.isalnum, tokenizer.decode(labels))).casefold()

    starts = [0, *itertools.accumulate(map(len, words))]
    heard_words = [plain([emission.label for emission in word]) for word in heard]
    for run in Levenshtein.opcodes(list(map(plain, words)), heard_words):
        if run.tag == "equal":
            for step in range(_AGREEING_WORDS, run.src_end - run.src_start - _AGREEING_WORDS + 1):
                before, after = heard[run.dest_start + step - 1][-1], heard[run.dest_start + step][0]
                if before.frame < after.frame:
                    yield _Cut(starts[run.src_start + step], before.frame, after.frame)


def _predicted(model: Transducer, labels: Sequence[int], context: Sequence[int], device: torch.device) -> Tensor:
    """(1, U + 1, dim): before each of the labels, and after the last."""
    return model.predict(torch.tensor([[model.blank, *context, *labels]], device=device))[0][:, len(context) :]
