ALTER TABLE alert_log ADD COLUMN IF NOT EXISTS tags Map(String, String);

-- Each time that somebody took an alert on, or gave it back. The latest row for an alert counts.
CREATE TABLE IF NOT EXISTS acknowledgement_log
(
    alert_id String,
    agent_id String,
    author String,
    reason String,
    withdrawn Bool,
    time DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = MergeTree
ORDER BY (alert_id, time)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- A silence that is ended early gets a second row, with an earlier end.
CREATE TABLE IF NOT EXISTS silence_log
(
    id String,
    rule String,
    agent_type String,
    tags Map(String, String),
    starts_us Int64,
    ends_us Int64,
    author String,
    reason String,
    ended_by String,
    _rank UInt64 DEFAULT bitNot(toUInt64(ends_us))
)
ENGINE = ReplacingMergeTree(_rank)
ORDER BY id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
