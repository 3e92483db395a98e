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
