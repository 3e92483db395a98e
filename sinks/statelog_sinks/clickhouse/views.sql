-- Views hold no data, so they are replaced whenever this file changes. The comment on each is shown
-- to users.

-- The records that are off the main line.
CREATE OR REPLACE VIEW off_line AS
SELECT agent_id, entry.version AS version, entry.hash_prefix AS hash_prefix
FROM divergences FINAL
ARRAY JOIN off_line AS entry
UNION ALL
SELECT agent_id, version, hash_prefix
FROM branch_growth
WHERE (agent_id, revision) IN (SELECT agent_id, max(revision) FROM divergences GROUP BY agent_id);

-- Every stored column of the main line, for readers that rebuild records.
CREATE OR REPLACE VIEW main_line AS
SELECT *
FROM records FINAL
WHERE _wrong_hash = '' AND (agent_id, version, reinterpretAsUInt64(hash)) NOT IN (SELECT * FROM off_line);

CREATE OR REPLACE VIEW mutations AS
SELECT
    agent_id, agent_type, version, time, kind, intent,
    cause_kind, cause_name, cause_id, cause_input, cause_error, trace_id, span_id,
    tags, ext, clock, parents, ops, length(ops) AS op_count,
    arraySum(o -> length(o.old) + length(o.new), ops) AS delta_bytes,
    has_anchor, writer, imported, time_unknown,
    lower(hex(r.prev_hash)) AS prev_hash, lower(hex(r.hash)) AS hash,
    _arrival, _partition, _position
FROM records AS r FINAL
WHERE _wrong_hash = '' AND (agent_id, version, reinterpretAsUInt64(r.hash)) NOT IN (SELECT * FROM off_line)
COMMENT 'One row for each record on the main line.';

-- ClickHouse's JSON functions write 1.0 as 1, so such numbers go through them in a wrapper.
CREATE OR REPLACE VIEW changes AS
SELECT
    agent_id, agent_type, version, time, kind, intent,
    cause_kind, cause_name, cause_id, cause_input, cause_error, trace_id, span_id, tags,
    o.op AS op, o.path AS path, nullIf(o.old, '') AS old, nullIf(o.new, '') AS new, op_index
FROM mutations
ARRAY JOIN ops AS o, arrayEnumerate(ops) AS op_index
UNION ALL
WITH
    replaceRegexpAll(anchor_state, '([:,[])(-?\\d+)\\.0\\b', '\\1[\\2,[],{},[{}],{}]') AS wrapped,
    JSONExtractKeysAndValuesRaw(wrapped) AS members
SELECT
    agent_id, agent_type, version, time, kind, intent,
    cause_kind, cause_name, cause_id, cause_input, cause_error, trace_id, span_id, tags,
    'add' AS op,
    replaceRegexpAll(o.1, '\\[(-?\\d+),\\[\\],\\{\\},\\[\\{\\}\\],\\{\\}\\]', '\\1.0') AS path,
    NULL AS old,
    replaceRegexpAll(o.2, '\\[(-?\\d+),\\[\\],\\{\\},\\[\\{\\}\\],\\{\\}\\]', '\\1.0') AS new,
    op_index
FROM main_line
ARRAY JOIN
    if(
        startsWith(anchor_state, '{'),
        arrayMap(m -> ('/' || replaceAll(replaceAll(m.1, '~', '~0'), '/', '~1'), m.2), members),
        [('', anchor_state)]
    ) AS o,
    if(startsWith(anchor_state, '{'), arrayEnumerate(members), [1]) AS op_index
WHERE version = 0
COMMENT 'One row for each op, with old and new as JSON text. Version 0 has an add for each key of the initial state.';

CREATE OR REPLACE VIEW activity AS
SELECT time, agent_id, agent_type, version, kind, paths, delta_bytes, time_unknown
FROM timeline FINAL
WHERE (agent_id, version, hash_prefix) NOT IN (SELECT * FROM off_line)
COMMENT 'The same records as mutations, with fewer columns and in order of time. Fast for a range of time.';

CREATE OR REPLACE VIEW agents AS
SELECT
    agent_id, agent_type, version, time, kind, intent, tags, toBool(CAST(kind AS String) = 'end') AS ended, false AS diverged,
    lower(hex(h.hash)) AS hash
FROM heads AS h FINAL
WHERE agent_id NOT IN (SELECT agent_id FROM off_line)
UNION ALL
SELECT agent_id, agent_type, version, time, kind, intent, tags, toBool(CAST(kind AS String) = 'end'), true, hash
FROM mutations
WHERE agent_id IN (SELECT agent_id FROM off_line)
ORDER BY agent_id DESC, version DESC
LIMIT 1 BY agent_id
COMMENT 'One row for each agent, from its latest record on the main line.';

CREATE OR REPLACE VIEW snapshots AS
SELECT
    agent_id, agent_type, version, time, kind, intent, tags,
    anchor_state AS state, lower(hex(anchor_state_hash)) AS state_hash,
    anchor_schema_version AS schema_version, anchor_reason AS reason, anchor_metadata AS metadata,
    anchor_clock AS clock, anchor_resources AS resources
FROM main_line
WHERE has_anchor
COMMENT 'The whole state as JSON text, at each version that has an anchor.';

CREATE OR REPLACE VIEW branches AS
SELECT
    agent_id, agent_type, version, time, kind, intent,
    cause_kind, cause_name, cause_id, cause_input, cause_error, trace_id, span_id, tags, ops, writer,
    if(_wrong_hash = '', 'diverged', 'wrong hash') AS reason,
    lower(hex(r.prev_hash)) AS prev_hash, lower(hex(r.hash)) AS hash,
    _arrival, _partition, _position
FROM records AS r FINAL
WHERE _wrong_hash != '' OR (agent_id, version, reinterpretAsUInt64(r.hash)) IN (SELECT * FROM off_line)
COMMENT 'The records that are off the main line: those of a second writer, and those with a wrong hash.';

CREATE OR REPLACE VIEW alerts AS
SELECT
    id, rule, kind, toString(status) AS status, agent_id, agent_type, version, summary,
    fromUnixTimestamp64Micro(started_us, 'UTC') AS started,
    fromUnixTimestamp64Micro(updated_us, 'UTC') AS updated,
    path, `values`, intent, cause, related, labels, annotations, notify, _arrival
FROM alert_log FINAL
COMMENT 'One row for each alert, with its latest status.';

-- The views below take parameters: SELECT * FROM hot_paths(since = now() - INTERVAL 1 HOUR, until = now())

CREATE OR REPLACE VIEW mutation_rate AS
SELECT
    toDateTime64(intDiv(toUnixTimestamp64Second(a.time), {step_seconds:UInt32}) * {step_seconds:UInt32}, 0, 'UTC') AS time,
    agent_type, count() AS mutations, count() / {step_seconds:UInt32} AS per_second
FROM activity AS a
WHERE a.time BETWEEN {since:DateTime64(6, 'UTC')} AND {until:DateTime64(6, 'UTC')} AND NOT time_unknown
GROUP BY 1, agent_type
ORDER BY 1, agent_type
COMMENT 'Records in each step of time, by agent type.';

CREATE OR REPLACE VIEW top_mutators AS
SELECT agent_id, agent_type, count() AS mutations, sum(delta_bytes) AS bytes, max(time) AS last_time
FROM activity
WHERE time BETWEEN {since:DateTime64(6, 'UTC')} AND {until:DateTime64(6, 'UTC')}
GROUP BY agent_id, agent_type
ORDER BY mutations DESC, agent_id
COMMENT 'The agents that wrote the most records.';

CREATE OR REPLACE VIEW hot_paths AS
SELECT
    arrayStringConcat(arrayMap(t -> if(match(t, '^[0-9]+$'), '*', t), splitByChar('/', exact)), '/') AS path,
    agent_type, sum(n) AS changes, uniqExactMerge(who) AS agents
FROM (
    SELECT paths, agent_type, count() AS n, uniqExactState(agent_id) AS who
    FROM activity
    WHERE time BETWEEN {since:DateTime64(6, 'UTC')} AND {until:DateTime64(6, 'UTC')}
    GROUP BY paths, agent_type
)
ARRAY JOIN paths AS exact
GROUP BY path, agent_type
ORDER BY changes DESC, path, agent_type
COMMENT 'The paths that changed most often, with * for a number.';

CREATE OR REPLACE VIEW delta_sizes AS
SELECT
    agent_type, count() AS mutations, sum(delta_bytes) AS bytes,
    quantileExact(0.5)(delta_bytes) AS p50, quantileExact(0.99)(delta_bytes) AS p99,
    max(delta_bytes) AS largest, argMax(agent_id, (delta_bytes, agent_id)) AS largest_agent_id
FROM activity
WHERE time BETWEEN {since:DateTime64(6, 'UTC')} AND {until:DateTime64(6, 'UTC')} AND notEmpty(paths)
GROUP BY agent_type
ORDER BY bytes DESC, agent_type
COMMENT 'The bytes of old and new values in each change, by agent type.';

CREATE OR REPLACE VIEW quiet_agents AS
SELECT agent_id, agent_type, version, time, kind, intent
FROM agents
WHERE NOT ended AND time < {since:DateTime64(6, 'UTC')}
ORDER BY time DESC, agent_id
COMMENT 'The agents that have not ended and have written nothing since a time.';

-- A value is read from the record's anchor, or else from its last op at or above the path.
CREATE OR REPLACE VIEW field_values AS
WITH
    arrayMap(
        t -> replaceAll(replaceAll(t, '~1', '/'), '~0', '~'), arrayPopFront(splitByChar('/', {path:String}))
    ) AS tokens,
    arrayLastIndex(
        (op, path) -> op NOT IN ('append', 'trim') AND startsWith({path:String} || '/', path || '/'),
        ops.op, ops.path
    ) AS last
SELECT
    agent_id, agent_type, version, time, time_unknown,
    nullIf(arrayFold(
        (json, token) -> if(
            startsWith(json, '['),
            JSONExtractRaw(json, ifNull(toUInt32OrNull(token) + 1, 0)), JSONExtractRaw(json, token)),
        arraySlice(tokens, 1 + if(has_anchor, 0, countSubstrings(ops.path[last], '/'))),
        JSONExtractRaw(if(has_anchor, anchor_state, ops.new[last]))
    ), '') AS value
FROM main_line
WHERE has_anchor OR last > 0;

CREATE OR REPLACE VIEW field_spans AS
SELECT
    agent_id, agent_type, version, value, time AS since,
    leadInFrame(toNullable(time)) OVER onward AS until,
    leadInFrame(value) OVER onward AS next_value,
    if(time_unknown OR leadInFrame(time_unknown) OVER onward, NULL, dateDiff('microsecond', since, until) / 1e6) AS seconds
FROM (
    SELECT *, lagInFrame(value) OVER (PARTITION BY agent_id ORDER BY version ROWS 1 PRECEDING) AS previous
    FROM field_values(path = {path:String})
)
WHERE ifNull(value, '') != ifNull(previous, '')
WINDOW onward AS (PARTITION BY agent_id ORDER BY version ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)
COMMENT 'Each stretch of time in which a field held one value. It sees the field or a parent being set, but not edits inside the value or a list that shifts.';
