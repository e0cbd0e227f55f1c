"""Whether an audio file was cut short. libsndfile reads what there is of most, and only notes it in its log."""

import os
import re
import struct
from pathlib import Path

import soundfile

_SHORT_WAV = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_WRITTEN_TO_A_PIPE = 0x7FFF0000  # sizes from here on stand for one that was not known yet
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)  # flags, frames, bytes


def is_cut_short(file: soundfile.SoundFile) -> bool:
    """As far as the headers tell."""
    match file.format:
        case "WAV" | "WAVEX":
            sizes = _SHORT_WAV.search(file.extra_info)
            return sizes is not None and int(sizes[2]) + 1 < int(sizes[1]) < _WRITTEN_TO_A_PIPE
        case "OGG":  # some recorders never mark the end, but they finish their last page
            return "Junk after the last page" in file.extra_info
        case "MP3":
            return _mp3_is_cut_short(Path(os.fsdecode(file.name)))
    return False


def ends_early(file: soundfile.SoundFile) -> bool:
    """A FLAC file shows it only when its last sample is sought. That moves the position."""
    if file.format != "FLAC" or not file.frames:
        return False
    try:
        file.seek(file.frames - 1)
    except soundfile.LibsndfileError:
        return True
    return False


def _mp3_is_cut_short(path: Path) -> bool:
    """Its first frame, after any ID3 tag, may state the stream's size. Encoders differ on whether that has the tags."""
    with path.open("rb") as file:
        head = file.read(10)
        tag_size = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:])) if head[:3] == b"ID3" else 0
        file.seek(tag_size)
        header = _XING_HEADER.search(file.read(64))
        return header is not None and file.seek(0, os.SEEK_END) < 0.99 * struct.unpack(">I", header[1])[0]
