-- Each pause, stop and release. A release gets a second row once its rollback is done or refused, and a
-- directive on a tag gets an empty one, with the outcome 'erased', once the last agent with that tag is erased.
-- agent_id is the target where that is an agent or a family. agent_type and tags are that agent's, if known.
CREATE TABLE IF NOT EXISTS directive_log
(
    id String,
    action LowCardinality(String),
    target_kind LowCardinality(String),
    target String,
    time_us Int64,
    author String,
    reason String,
    team String,
    rule String,
    alert String,
    agent_id String,
    agent_type Nullable(String),
    tags Map(String, String),
    ends Array(String),
    exempts_from Array(String),
    rollback_to Nullable(Int64),
    outcome LowCardinality(String),
    _arrival DateTime64(6, 'UTC') DEFAULT now64(6),
    -- Several servers may store the directive of one alert. The earliest counts.
    _rank UInt128 DEFAULT bitShiftLeft(toUInt128(outcome != ''), 64) + bitNot(toUInt64(time_us)),

    INDEX by_arrival _arrival TYPE minmax
)
ENGINE = ReplacingMergeTree(_rank)
ORDER BY id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- The agents that a server has told of a directive.
CREATE TABLE IF NOT EXISTS directive_hearings
(
    directive String,
    agent_id String
)
ENGINE = ReplacingMergeTree
ORDER BY (directive, agent_id)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
