ALTER TABLE alert_log
    ADD COLUMN IF NOT EXISTS action LowCardinality(String),
    ADD COLUMN IF NOT EXISTS target_kind LowCardinality(String),
    ADD COLUMN IF NOT EXISTS ordered_us Int64,
    ADD COLUMN IF NOT EXISTS action_limit Int64,
    ADD COLUMN IF NOT EXISTS action_limit_us Int64,
    ADD COLUMN IF NOT EXISTS outcome LowCardinality(String),
    ADD COLUMN IF NOT EXISTS outcome_note String,
    ADD COLUMN IF NOT EXISTS directive String;

-- What came of each alert's action. It is kept apart because the row that resolves an alert comes from the
-- rules, which never learn it. A directive that was given outranks any attempt that gave none.
CREATE TABLE IF NOT EXISTS outcome_log
(
    alert_id String,
    agent_id String,
    action LowCardinality(String),
    outcome LowCardinality(String),
    outcome_note String,
    directive String,
    _rank UInt8 DEFAULT multiIf(outcome IN ('paused', 'stopped', 'denied'), 2, outcome = 'skipped', 0, 1)
)
ENGINE = ReplacingMergeTree(_rank)
ORDER BY alert_id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
