-- One row for each record, with every field that its producer wrote. Columns that start with _ are
-- the store's own. Copies of a record collapse into the one with the first log position. A copy that
-- does not match its hash has another key, so it never replaces the true record.
-- The table has no partitions: an agent's clock may be wrong by years, and reads go by agent.
CREATE TABLE IF NOT EXISTS records
(
    format UInt8 CODEC(ZSTD(1)),
    agent_id String CODEC(ZSTD(1)),
    agent_type LowCardinality(String) CODEC(ZSTD(1)),
    version Int64 CODEC(Delta, ZSTD(1)),
    writer String CODEC(ZSTD(1)),
    time DateTime64(6, 'UTC') DEFAULT fromUnixTimestamp64Micro(_time_us) CODEC(Delta, ZSTD(1)),
    imported Bool CODEC(ZSTD(1)),
    time_unknown Bool CODEC(ZSTD(1)),
    kind LowCardinality(String) CODEC(ZSTD(1)),
    intent String CODEC(ZSTD(1)),
    has_cause Bool CODEC(ZSTD(1)),
    cause_kind String CODEC(ZSTD(1)),
    cause_name String CODEC(ZSTD(1)),
    cause_id String CODEC(ZSTD(1)),
    cause_input String CODEC(ZSTD(1)),
    cause_error String CODEC(ZSTD(1)),
    trace_id String CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    tags Map(String, String) CODEC(ZSTD(1)),
    ext Map(String, String) CODEC(ZSTD(1)),
    clock Map(String, Int64) CODEC(ZSTD(1)),
    parents Array(Tuple(agent_id String, version Int64)) CODEC(ZSTD(1)),
    ops Array(Tuple(op String, path String, old String, new String)) CODEC(ZSTD(1)),
    has_anchor Bool CODEC(ZSTD(1)),
    anchor_state String CODEC(ZSTD(1)),
    anchor_state_hash FixedString(32) DEFAULT unhex(_anchor_state_hash_hex) CODEC(ZSTD(1)),
    anchor_schema_version Int64 CODEC(ZSTD(1)),
    anchor_previous_version Int64 CODEC(ZSTD(1)),
    anchor_previous_hash FixedString(32) DEFAULT unhex(_anchor_previous_hash_hex) CODEC(ZSTD(1)),
    anchor_reason String CODEC(ZSTD(1)),
    anchor_metadata String CODEC(ZSTD(1)),
    anchor_clock Map(String, Int64) CODEC(ZSTD(1)),
    anchor_resources Map(String, String) CODEC(ZSTD(1)),
    prev_hash FixedString(32) DEFAULT unhex(_prev_hash_hex) CODEC(NONE),
    hash FixedString(32) DEFAULT unhex(_hash_hex) CODEC(NONE),

    -- Empty, or the hash in hexadecimal that the fields really had on arrival.
    _wrong_hash String CODEC(ZSTD(1)),
    -- The Kafka partition and offset, or -1 and the server's sequence.
    _partition Int32 CODEC(ZSTD(1)),
    _position Int64 CODEC(Delta, ZSTD(1)),
    _arrival DateTime64(6, 'UTC') DEFAULT fromUnixTimestamp64Micro(_arrival_us) CODEC(Delta, ZSTD(1)),
    -- Higher for what came earlier in the log.
    _rank UInt64 DEFAULT bitNot(bitShiftLeft(toUInt64(_partition + 1), 48) + toUInt64(_position))
        CODEC(Delta, ZSTD(1)),

    -- The writer sends JSON, which has neither bytes nor times. These are not stored.
    _time_us Int64 EPHEMERAL,
    _arrival_us Int64 EPHEMERAL,
    _anchor_state_hash_hex String EPHEMERAL,
    _anchor_previous_hash_hex String EPHEMERAL,
    _prev_hash_hex String EPHEMERAL,
    _hash_hex String EPHEMERAL,

    INDEX by_time time TYPE minmax,
    INDEX by_position _position TYPE minmax,
    INDEX by_cause cause_id TYPE bloom_filter(0.01),
    INDEX by_trace trace_id TYPE bloom_filter(0.01)
)
ENGINE = ReplacingMergeTree(_rank)
PRIMARY KEY (agent_id, version)
ORDER BY (agent_id, version, hash, _wrong_hash)
SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Derived from records: a thin copy in order of time, for views of the fleet.
-- hash_prefix is the first eight bytes of the record's hash.
CREATE TABLE IF NOT EXISTS timeline
(
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    agent_id String CODEC(ZSTD(1)),
    version Int64 CODEC(T64, ZSTD(1)),
    hash_prefix UInt64 CODEC(NONE),
    agent_type LowCardinality(String) CODEC(ZSTD(1)),
    kind LowCardinality(String) CODEC(ZSTD(1)),
    time_unknown Bool CODEC(ZSTD(1)),
    paths Array(String) CODEC(ZSTD(1)),
    delta_bytes UInt32 CODEC(T64, ZSTD(1))
)
ENGINE = ReplacingMergeTree
PRIMARY KEY time
ORDER BY (time, agent_id, version, hash_prefix)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Derived from records: each agent's highest version, on whichever branch.
CREATE TABLE IF NOT EXISTS heads
(
    agent_id String CODEC(ZSTD(1)),
    -- The version, and then the hash to break ties.
    height UInt128 CODEC(ZSTD(1)),
    version Int64 CODEC(ZSTD(1)),
    agent_type LowCardinality(String) CODEC(ZSTD(1)),
    time DateTime64(6, 'UTC') CODEC(ZSTD(1)),
    kind LowCardinality(String) CODEC(ZSTD(1)),
    intent String CODEC(ZSTD(1)),
    tags Map(String, String) CODEC(ZSTD(1)),
    hash FixedString(32) CODEC(NONE)
)
ENGINE = ReplacingMergeTree(height)
ORDER BY agent_id
SETTINGS index_granularity = 1024, old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- For the few agents whose records are not one chain, those that are off the main line.
-- The highest revision saw the most records.
CREATE TABLE IF NOT EXISTS divergences
(
    agent_id String,
    revision Int64,
    off_line Array(Tuple(version Int64, hash_prefix UInt64)),
    -- Its records came through several partitions, so no one sink sees them all.
    scattered Bool
)
ENGINE = ReplacingMergeTree(revision)
ORDER BY agent_id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Each alert collapses into the first report of its furthest status.
CREATE TABLE IF NOT EXISTS alert_log
(
    id String,
    rule LowCardinality(String),
    kind LowCardinality(String),
    status Enum8('pending' = 0, 'firing' = 1, 'resolved' = 2),
    agent_id String,
    agent_type LowCardinality(String),
    version Int64,
    summary String,
    started_us Int64,
    updated_us Int64,
    path String,
    `values` String,
    intent String,
    cause String,
    related Array(String),
    labels Map(String, String),
    annotations Map(String, String),
    notify Bool,
    _arrival DateTime64(6, 'UTC') DEFAULT now64(6),
    _rank UInt128 DEFAULT bitShiftLeft(toUInt128(toInt8(status)), 64) + bitNot(toUInt64(updated_us))
)
ENGINE = ReplacingMergeTree(_rank)
ORDER BY id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
