-- For each agent, the records that seals hold on its main line. The server writes this at each seal, so
-- that every sink can tell which resolves to refuse. Verification goes by the seals themselves.
CREATE TABLE IF NOT EXISTS sealed_heads
(
    agent_id String CODEC(ZSTD(1)),
    serial Int64 CODEC(ZSTD(1)),
    -- Hashes are hexadecimal. There is one pin, and one more before each gap.
    pins Array(Tuple(version Int64, hash String)) CODEC(ZSTD(1)),
    -- The resolves that an admin has ordered since. Once one is stored, it takes the place of the pins.
    ordered Array(Tuple(version Int64, hash String)) CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(serial)
ORDER BY agent_id
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Records that have extended a losing branch since the row of `divergences` with this revision was written.
CREATE TABLE IF NOT EXISTS branch_growth
(
    agent_id String,
    revision Int64,
    version Int64,
    hash_prefix UInt64
)
ENGINE = ReplacingMergeTree
ORDER BY (agent_id, revision, version, hash_prefix)
SETTINGS old_parts_lifetime = 5,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Whether versions are missing from the main line, and the versions at which strays begin.
ALTER TABLE divergences ADD COLUMN IF NOT EXISTS gapped Bool, ADD COLUMN IF NOT EXISTS strays Array(Int64);
