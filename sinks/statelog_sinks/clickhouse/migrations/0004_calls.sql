-- What models cost, for the view `calls`. A row of the source 'library' is for one model as records name it.
-- The one row of the source 'operator' has a rate for each of its patterns. The one of the source 'scan'
-- has, as its model, the version of the library that all stored calls were last looked up in.
CREATE TABLE IF NOT EXISTS prices
(
    source LowCardinality(String),
    model String,
    provider String,
    patterns Array(String),
    rates Array(Tuple(
        input Float64, output Float64, cache_read Float64, cache_write Float64, call Float64,
        from_us Int64, from_second Int64, to_second Int64, above_input_tokens Int64)),
    written DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ReplacingMergeTree(written)
ORDER BY (source, model, provider)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- A cache behind the view `states`: an agent's state after the record with this hash, in hexadecimal.
CREATE TABLE IF NOT EXISTS replayed_states
(
    agent_id String CODEC(ZSTD(1)),
    version Int64 CODEC(ZSTD(1)),
    hash String CODEC(ZSTD(1)),
    state String CODEC(ZSTD(1)),
    written DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ReplacingMergeTree(written)
ORDER BY agent_id
SETTINGS index_granularity = 256, index_granularity_bytes = 1048576, old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Finds a call that is not the first of its record, as by_cause finds the first.
ALTER TABLE records ADD INDEX IF NOT EXISTS by_other_cause
    arrayMap(c -> c.1, JSONExtract(ext['statelog.calls'], 'Array(Tuple(id String))')) TYPE bloom_filter(0.01);
