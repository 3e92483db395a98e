from aiokafka import codec

from statelog_processors.kafka.internals import LZ4_LEVEL, Internals


def test_the_workers_producer_compresses_at_the_quick_level():
    payload = " ".join(str(number * number % 977) for number in range(5000)).encode()
    Internals(None, {})
    assert codec.lz4_encode(payload) == codec.lz4_encode(payload, LZ4_LEVEL) != codec.lz4_encode(payload, 9)
