"""What an agent does with other agents."""

from statelog.writer import Writer


class Causal:
    _writer: Writer
