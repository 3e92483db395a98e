"""Conversations in short, for comparing, and a picture to put in them."""

import base64
import struct
import zlib


def items_of(steps, *kinds):
    return [item for step in steps for item in step["items"] if not kinds or item["kind"] in kinds]


def outline(steps):
    """Each item but the system prompts, as a tuple of what matters most in it."""

    def short(item):
        if item["kind"] == "message":
            return item.get("role", ""), item.get("text", "")
        if item["kind"] == "tool_call":
            return item.get("name", ""), item["status"], item.get("output", "")
        return item["kind"], item.get("status") or item.get("name") or item.get("count") or item.get("text")

    return [short(item) for item in items_of(steps) if item.get("role") != "system"]


def png(width=96, height=64):
    """A gradient, in base64."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = (b"\0" + b"".join(bytes((x % 256, y % 256, 200)) for x in range(width)) for y in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    image = (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"".join(rows))) + chunk(b"IEND", b"")
    )
    return base64.b64encode(image).decode()
