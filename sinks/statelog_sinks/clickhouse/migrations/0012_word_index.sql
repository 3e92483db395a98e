-- A cache that tells a search which records to read. A row is for one block of an agent's versions, and
-- is made from its records from `version` to `last`. statelog_history.queries.word_index explains it.
CREATE TABLE IF NOT EXISTS word_index
(
    agent_id String CODEC(ZSTD(1)),
    block Int64 CODEC(ZSTD(1)),
    version Int64 CODEC(ZSTD(1)),
    last Int64 CODEC(ZSTD(1)),
    fingerprint UInt64 CODEC(NONE),
    -- Each search reads all of this column, so its codec is the one that is quickest to read.
    words String CODEC(LZ4),
    streamed Array(String) CODEC(LZ4),
    trimmed Bool CODEC(ZSTD(1)),
    written DateTime64(6, 'UTC') DEFAULT now64(6) CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(written)
ORDER BY (agent_id, block)
SETTINGS index_granularity = 1024, index_granularity_bytes = 262144, old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
