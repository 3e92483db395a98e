"""Size limits. Those of topics, changelogs and HTTP bodies follow from the limit on a record."""

MIB = 1024 * 1024

STATE_BYTES_MAX = 16 * MIB
STATE_DEPTH_MAX = 100
# A tagged value, such as a tuple, takes two levels of JSON for one level of the user's value.
LOGGED_DEPTH_MAX = 2 * STATE_DEPTH_MAX + 2

# A record that replaces a whole state holds it three times: old, new and in the anchor.
RECORD_BYTES_MAX = 4 * STATE_BYTES_MAX
# One record with the envelope of a Kafka message, a dead letter or an HTTP batch around it.
MESSAGE_BYTES_MAX = RECORD_BYTES_MAX + MIB
# The least `max.message.bytes` that a topic may have. What is too large for a topic goes in parts.
TOPIC_LIMIT_BYTES_MIN = 1_000_000

AGENT_ID_BYTES_MAX = 512
VERSION_MAX = 2**63 - 1
# The last microsecond of 2261, within what both ClickHouse and nanosecond clocks can hold.
TIME_US_MAX = 9_214_646_399_999_999
