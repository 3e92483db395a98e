"""Searching a folder for bytes, also inside ClickHouse's compressed blocks."""

import os
import struct
from pathlib import Path

import cramjam

# A checksum, the codec, the block's size from the codec on, and its size unpacked.
_BLOCK = struct.Struct("<16sBII")
_LZ4, _ZSTD = 0x82, 0x90


def _unpacked(data):
    offset = 0
    while offset + _BLOCK.size <= len(data):
        _, codec, size, plain_size = _BLOCK.unpack_from(data, offset)
        body = data[offset + _BLOCK.size : offset + 16 + size]
        if len(body) != size - 9:
            return
        if codec == _ZSTD:
            yield bytes(cramjam.zstd.decompress(body))
        elif codec == _LZ4:
            yield bytes(cramjam.lz4.decompress_block(body, output_len=plain_size))
        offset += 16 + size


def files_holding(folder, *texts):
    """The files under the folder that hold any of the texts, as they are or in hexadecimal."""
    needles = [form.encode() for t in texts for form in (t, t.encode().hex(), t.encode().hex().upper())]
    found = []
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # ClickHouse merged it away meanwhile.
            continue
        if any(needle in form for form in (data, b"".join(_unpacked(data))) for needle in needles):
            found.append(path.relative_to(folder))
    return found
