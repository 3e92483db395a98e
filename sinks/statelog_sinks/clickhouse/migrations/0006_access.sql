-- Named tokens, and the roles of people and groups. One that is ended early gets a second row, with an
-- earlier end. Of a token's secret there is only `digest`, its SHA-256 in hexadecimal.
CREATE TABLE IF NOT EXISTS grant_log
(
    id String,
    name String,
    digest String,
    role String,
    types Array(String),
    tags Array(Tuple(name String, value String)),
    created_us Int64,
    created_by String,
    ends_us Int64,
    revoked_by String,
    -- Since this row was written, no server on this database answers a caller without a token.
    closes Bool,
    _rank UInt64 DEFAULT bitNot(toUInt64(ends_us))
)
ENGINE = ReplacingMergeTree(_rank)
ORDER BY id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Who delivered the record. It is empty for those that were stored before this column was.
ALTER TABLE records ADD COLUMN IF NOT EXISTS _principal LowCardinality(String) CODEC(ZSTD(1));

-- The keys by which servers vouch, in a Kafka header, for who delivered a record. They are hexadecimal.
CREATE TABLE IF NOT EXISTS vouching_keys (key String)
ENGINE = ReplacingMergeTree
ORDER BY key
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Who asked for what. Each run of a server writes one chain of rows, numbered from 1. An erasure replaces
-- `target`, `detail` and `salt` with a higher revision. Hashes are hexadecimal.
CREATE TABLE IF NOT EXISTS access_log
(
    chain LowCardinality(String),
    serial Int64 CODEC(Delta, ZSTD(1)),
    time_us Int64 CODEC(Delta, ZSTD(1)),
    principal String CODEC(ZSTD(1)),
    address String CODEC(ZSTD(1)),
    action LowCardinality(String),
    route LowCardinality(String),
    status UInt16 CODEC(ZSTD(1)),
    requests UInt64 CODEC(ZSTD(1)),
    target String CODEC(ZSTD(1)),
    detail String CODEC(ZSTD(1)),
    salt String CODEC(ZSTD(1)),
    content_hash String CODEC(ZSTD(1)),
    prev_hash String CODEC(ZSTD(1)),
    hash String CODEC(ZSTD(1)),
    revision UInt32 CODEC(ZSTD(1)),

    INDEX by_time time_us TYPE minmax
)
ENGINE = ReplacingMergeTree(revision)
ORDER BY (chain, serial)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
