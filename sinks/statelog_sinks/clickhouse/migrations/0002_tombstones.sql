-- Agents that were erased or cut by retention, so that no sink stores their records again.
-- digest is SHA-256 of key and then the agent's id. All rows have the same random key.
CREATE TABLE IF NOT EXISTS tombstones
(
    digest FixedString(32) CODEC(NONE),
    -- Versions below this are gone. For an erased agent it is the largest Int64.
    first_kept Int64,
    key FixedString(32),
    -- Rises with each write, so that a sink reads only what is new.
    serial Int64,

    INDEX by_serial serial TYPE minmax
)
ENGINE = ReplacingMergeTree(first_kept)
ORDER BY digest
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Sealing looks for the rows that arrived since it last ran.
ALTER TABLE records ADD INDEX IF NOT EXISTS by_arrival _arrival TYPE minmax;
