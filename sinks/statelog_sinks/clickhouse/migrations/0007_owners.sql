-- The limits of the token that delivered a record, as Team.key spells them. Empty if it had none.
ALTER TABLE records ADD COLUMN IF NOT EXISTS _team LowCardinality(String) CODEC(ZSTD(1));
ALTER TABLE alert_log ADD COLUMN IF NOT EXISTS team LowCardinality(String);

-- For each agent, what its first record to arrive said. That decides which teams have the agent, so the
-- row stays when retention cuts the record.
CREATE TABLE IF NOT EXISTS owners
(
    agent_id String CODEC(ZSTD(1)),
    agent_type LowCardinality(String) CODEC(ZSTD(1)),
    tags Map(String, String) CODEC(ZSTD(1)),
    team LowCardinality(String) CODEC(ZSTD(1)),
    -- Higher for what arrived earlier, and within a microsecond for what came earlier in the log.
    seniority UInt128 CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(seniority)
ORDER BY agent_id
SETTINGS index_granularity = 1024, old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- What each record would make of its agent's row. One with a wrong hash counts too, since it is stored.
CREATE VIEW IF NOT EXISTS owner_claims AS
SELECT
    agent_id, agent_type, tags, _team AS team,
    bitShiftLeft(toUInt128(bitNot(toUInt64(toUnixTimestamp64Micro(_arrival)))), 64) + _rank AS seniority,
    _partition, _position, _arrival
FROM records;

CREATE MATERIALIZED VIEW IF NOT EXISTS fill_owners TO owners AS
SELECT
    agent_id, agent_type, tags, _team AS team,
    bitShiftLeft(toUInt128(bitNot(toUInt64(toUnixTimestamp64Micro(_arrival)))), 64) + _rank AS seniority
FROM records;

INSERT INTO owners SELECT agent_id, agent_type, tags, team, seniority FROM owner_claims;
