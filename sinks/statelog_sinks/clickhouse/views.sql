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
    _arrival, _partition, _position, _principal AS principal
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
    _arrival, _partition, _position, _principal AS principal
FROM records AS r FINAL
WHERE _wrong_hash != '' OR (agent_id, version, reinterpretAsUInt64(r.hash)) IN (SELECT * FROM off_line)
COMMENT 'The records that are off the main line: those of a second writer, and those with a wrong hash.';

CREATE OR REPLACE VIEW access AS
SELECT
    fromUnixTimestamp64Micro(time_us, 'UTC') AS time, principal, action, target,
    multiIf(status = 0, 'interrupted', status < 400, 'ok', status IN (401, 403), 'refused', 'failed') AS outcome,
    requests, route, detail, status, address, chain, serial
FROM access_log FINAL
COMMENT 'For admins: who read, queried, exported, erased or ordered what. Repeats share a row, so count with sum(requests).';

CREATE OR REPLACE VIEW states AS
SELECT
    a.agent_id AS agent_id, agent_type, a.version AS version, time, tags, ended,
    if(r.hash = a.hash, r.state, NULL) AS state
FROM replayed_states AS r FINAL
RIGHT JOIN agents AS a ON r.agent_id = a.agent_id
COMMENT 'One row for each agent, with its latest state as JSON text. That is NULL until the server has replayed it, which it does before each query that it gets on this view.';

-- Each record's mention of each of its calls, as record/calls.py reads them. A repeated delivery shows twice.
-- The second part splits the calls that release 0.1 logged as one cause, with names such as "a, b".
CREATE OR REPLACE VIEW call_mentions AS
WITH
    JSONExtract(ext['statelog.calls'], 'Array(Tuple(
        kind String, name String, id String, input String, error String, output String, output_at Array(UInt32),
        stage String, key String, usage Tuple(
            input_tokens Nullable(UInt64), output_tokens Nullable(UInt64), cache_read_tokens Nullable(UInt64),
            cache_write_tokens Nullable(UInt64), cost_usd Nullable(Float64), seconds Nullable(Float64),
            provider String)))') AS members,
    splitByString(', ', cause_id) AS ids,
    splitByString(', ', cause_name) AS names,
    position(cause_id, ', ') > 0 AND mapContains(ext, 'checkpoint') AND NOT mapContains(ext, 'statelog.calls')
        AND length(names) = length(ids) AS is_joined,
    if(ext['statelog.family'] = '', agent_id, ext['statelog.family']) AS root
SELECT
    agent_id, agent_type, version, reinterpretAsUInt64(hash) AS hash_prefix, place, time, tags, imported,
    ext['statelog.run'] AS run_id, root AS family, trace_id, span_id,
    if(place = 1, cause_kind, m.kind) AS said_kind,
    if(place = 1, cause_name, m.name) AS name,
    if(place = 1, cause_id, m.id) AS id,
    if(place = 1, cause_input, m.input) AS input,
    if(place = 1, cause_error, m.error) AS error,
    if(
        length(m.output_at) = 3,
        substringUTF8(
            if(m.output_at[1] = 0, anchor_state, ops.new[m.output_at[1]]), m.output_at[2] + 1, m.output_at[3]),
        m.output
    ) AS output,
    m.stage AS stage, m.key AS key, m.usage.input_tokens AS input_tokens, m.usage.output_tokens AS output_tokens,
    m.usage.cache_read_tokens AS cache_read_tokens, m.usage.cache_write_tokens AS cache_write_tokens,
    m.usage.cost_usd AS cost_usd, m.usage.seconds AS seconds, m.usage.provider AS provider
FROM records
ARRAY JOIN emptyArrayToSingle(members) AS m, arrayEnumerate(emptyArrayToSingle(members)) AS place
WHERE has_cause AND _wrong_hash = '' AND NOT is_joined
UNION ALL
SELECT
    agent_id, agent_type, version, reinterpretAsUInt64(hash), place, time, tags, imported, '', root,
    trace_id, span_id, cause_kind, names[place], ids[place], JSONExtractRaw(cause_input, place),
    JSONExtractString(
        arrayFirst(
            said -> JSONExtractString(said, 'tool_call_id') = ids[place] AND JSONExtractString(said, 'status') = 'error',
            ops.new),
        'content'),
    '', '', '', NULL, NULL, NULL, NULL, NULL, NULL, ''
FROM (SELECT * FROM records PREWHERE position(cause_id, ', ') > 0)
ARRAY JOIN arrayEnumerate(ids) AS place
WHERE _wrong_hash = '' AND is_joined;

-- For each column, the first mention that has a value counts, so that no later record changes a sealed one.
CREATE OR REPLACE VIEW unpriced_calls AS
WITH (m.version, m.place) AS turn
SELECT
    agent_id, argMin(m.agent_type, turn) AS agent_type, min(m.version) AS version, argMin(m.time, turn) AS time,
    argMin(m.tags, turn) AS tags, argMin(m.family, turn) AS family, argMin(m.run_id, turn) AS run_id,
    transform(
        m.said_kind, ['tool', 'tool_result', 'user', 'input'], ['tool_call', 'tool_call', 'user_input', 'user_input'],
        m.said_kind) AS kind,
    argMinIf(m.name, turn, m.name != '') AS name, argMin(m.id, turn) AS id,
    argMinIf(m.input, turn, m.input != '') AS input, argMinIf(m.output, turn, m.output != '') AS output,
    argMinIf(m.error, turn, m.error != '') AS error, toBool(min(m.stage = 'begun')) AS pending,
    argMin(m.input_tokens, turn) AS input_tokens, argMin(m.output_tokens, turn) AS output_tokens,
    argMin(m.cache_read_tokens, turn) AS cache_read_tokens, argMin(m.cache_write_tokens, turn) AS cache_write_tokens,
    argMin(m.cost_usd, turn) AS given_cost_usd, argMin(m.seconds, turn) AS seconds,
    argMinIf(m.provider, turn, m.provider != '') AS provider,
    argMin(m.trace_id, turn) AS trace_id, argMin(m.span_id, turn) AS span_id, argMin(m.imported, turn) AS imported,
    toBool((agent_id, m.version, m.hash_prefix) IN (SELECT * FROM off_line)) AS on_branch
FROM call_mentions AS m
WHERE m.stage != 'echo' AND (
    kind IN ('llm_call', 'tool_call', 'user_input', 'approval', 'handoff', 'directive')
    OR coalesce(m.input_tokens, m.output_tokens) IS NOT NULL OR coalesce(m.cost_usd, m.seconds) IS NOT NULL)
GROUP BY
    agent_id, on_branch, kind,
    multiIf(
        m.key != '', 'key ' || m.key,
        m.id != '' AND m.stage = '', 'id ' || m.id,
        concat(m.version, ' ', m.hash_prefix, ' ', m.place));

-- The cost is as Prices.cost_usd() works it out.
CREATE OR REPLACE VIEW calls AS
WITH
    (SELECT groupArrayArray(patterns) FROM prices FINAL WHERE source = 'operator') AS own_patterns,
    (SELECT groupArrayArray(rates) FROM prices FINAL WHERE source = 'operator') AS own_rates,
    ifNull(input_tokens, 0) AS prompt,
    toUnixTimestamp64Second(time) % 86400 AS second,
    if(lengthUTF8(name) <= 300, arrayFirstIndex(pattern -> match(name, pattern), own_patterns), 0) AS own,
    arrayLastIndex(
        r -> toUnixTimestamp64Micro(time) >= r.6 AND toInt64(prompt) > r.9
            AND if(r.8 < r.7, second >= r.7 OR second < r.8, second >= r.7 AND second < r.8),
        listed.rates) AS applying,
    if(own > 0, own_rates[own], listed.rates[applying]) AS rate,
    ifNull(cache_read_tokens, 0) AS read, ifNull(cache_write_tokens, 0) AS written
SELECT
    agent_id, agent_type, version, time, tags, kind, name, id, input, output, error, pending,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
    ifNull(given_cost_usd, if(
        coalesce(input_tokens, output_tokens) IS NULL OR own + applying = 0, NULL,
        (greatest(0, toInt64(prompt) - toInt64(read + written)) * rate.1 + ifNull(output_tokens, 0) * rate.2
            + read * rate.3 + written * rate.4) / 1e6 + rate.5
    )) AS cost_usd,
    seconds, c.provider AS provider, run_id, family, trace_id, span_id, imported, on_branch
FROM unpriced_calls AS c
LEFT JOIN (SELECT model, provider, rates FROM prices FINAL WHERE source = 'library') AS listed
    ON c.name = listed.model AND c.provider = listed.provider
COMMENT 'One row for each call, however many records mention it. Those on a losing branch were made too, and are marked.';

CREATE OR REPLACE VIEW runs AS
WITH
    r.ext['statelog.run_status'] AS mark,
    mark IN ('succeeded', 'failed', 'stopped') AS is_end
SELECT
    agent_id, argMin(r.agent_type, r.version) AS agent_type, r.ext['statelog.run'] AS run_id,
    if(countIf(mark != '') = 0, 'running', argMaxIf(mark, r.version, mark != '')) AS status,
    argMaxIf(r.ext['statelog.run_error'], r.version, mark != '') AS error,
    min(r.time) AS started,
    if(argMaxIf(is_end, r.version, mark != ''), argMaxIf(r.time, r.version, mark != ''), NULL) AS ended,
    if(max(r.time_unknown), NULL, dateDiff('microsecond', started, ended) / 1e6) AS seconds,
    min(r.version) AS first_version, max(r.version) AS last_version, argMin(r.tags, r.version) AS tags,
    argMin(if(r.ext['statelog.family'] = '', agent_id, r.ext['statelog.family']), r.version) AS family,
    argMin(r.imported, r.version) AS imported,
    toBool(min((agent_id, r.version, reinterpretAsUInt64(r.hash)) IN (SELECT * FROM off_line))) AS on_branch
FROM records AS r
WHERE _wrong_hash = '' AND run_id != ''
GROUP BY agent_id, run_id
COMMENT 'One row for each run. Its status is running, waiting, succeeded, failed or stopped.';

CREATE OR REPLACE VIEW silences AS
SELECT
    id, rule, agent_id, agent_type, tags,
    fromUnixTimestamp64Micro(starts_us, 'UTC') AS starts, fromUnixTimestamp64Micro(ends_us, 'UTC') AS ends,
    toBool(starts <= now64(6) AND now64(6) < ends) AS active, author, reason, ended_by
FROM silence_log FINAL
COMMENT 'One row for each silence, past ones too. An empty rule, agent or type stands for any.';

-- A release has taken effect as Directive.is_firm_release says.
CREATE OR REPLACE VIEW directives AS
SELECT
    id, action, target_kind, target, fromUnixTimestamp64Micro(time_us, 'UTC') AS time, author, reason, rule, alert,
    team, rollback_to, outcome AS rollback_outcome,
    toBool(ended_by = '' AND (action != 'release' OR (rollback_to IS NOT NULL AND outcome = ''))) AS standing,
    ended_by
FROM directive_log AS d FINAL
LEFT JOIN (
    SELECT ended, argMin(id, time_us) AS ended_by
    FROM directive_log FINAL
    ARRAY JOIN ends AS ended
    WHERE rollback_to IS NULL OR outcome = 'done'
    GROUP BY ended
) AS releases ON d.id = releases.ended
WHERE outcome != 'erased'
COMMENT 'One row for each pause, stop and release, past ones too. The records that obey one have its id as their cause_id.';

-- A silence covers an alert as Silence.covers() says.
CREATE OR REPLACE VIEW alerts AS
WITH (
    SELECT groupArray((id, rule, agent_type, mapKeys(tags), mapValues(tags), agent_id)) FROM silences WHERE active
) AS in_force
SELECT
    id, rule, kind, toString(a.status) AS status, agent_id, agent_type, version, summary,
    fromUnixTimestamp64Micro(started_us, 'UTC') AS started,
    fromUnixTimestamp64Micro(updated_us, 'UTC') AS updated,
    path, `values`, intent, cause, related, labels, annotations, notify, _arrival, tags,
    acknowledged_at, acknowledged_by, acknowledged_reason,
    arraySort(arrayMap(s -> s.1, arrayFilter(
        s -> status != 'resolved' AND (s.2 = '' OR s.2 = rule) AND (s.3 = '' OR s.3 = agent_type)
            AND (s.6 = '' OR s.6 = agent_id) AND hasAll(arrayZip(mapKeys(tags), mapValues(tags)), arrayZip(s.4, s.5)),
        in_force))) AS silenced_by,
    if(done_action != '', done_action, a.action) AS action, target_kind,
    done_outcome AS outcome, done_note AS outcome_note, done_directive AS directive
FROM alert_log AS a FINAL
LEFT JOIN (
    SELECT
        alert_id, toNullable(max(time)) AS acknowledged_at,
        argMax(author, time) AS acknowledged_by, argMax(reason, time) AS acknowledged_reason
    FROM acknowledgement_log
    GROUP BY alert_id
    HAVING NOT argMax(withdrawn, time)
) AS taken ON a.id = taken.alert_id
LEFT JOIN (
    SELECT
        alert_id AS done_id, action AS done_action, outcome AS done_outcome, outcome_note AS done_note,
        directive AS done_directive
    FROM outcome_log FINAL
) AS done ON a.id = done.done_id
COMMENT 'One row for each alert, with its latest status, what its action did, who has acknowledged it, and the silences that cover it now.';

-- The views below take parameters: SELECT * FROM hot_paths(since = now() - INTERVAL 1 HOUR, until = now())

-- The range may cut the first and the last step short, and so may the present.
CREATE OR REPLACE VIEW mutation_rate AS
WITH
    toUnixTimestamp64Micro(toDateTime64(time, 6)) AS step_us,
    toUnixTimestamp64Micro(now64(6)) AS now_us,
    greatest(step_us, toUnixTimestamp64Micro({since:DateTime64(6, 'UTC')})) AS from_us,
    least(step_us + toInt64({step_seconds:UInt32}) * 1000000, toUnixTimestamp64Micro({until:DateTime64(6, 'UTC')})) AS to_us
SELECT
    time, agent_type, mutations,
    mutations / greatest(1, (if(now_us > from_us, least(now_us, to_us), to_us) - from_us) / 1e6) AS per_second
FROM (
    SELECT
        toDateTime64(intDiv(toUnixTimestamp64Second(a.time), {step_seconds:UInt32}) * {step_seconds:UInt32}, 0, 'UTC') AS time,
        agent_type, count() AS mutations
    FROM activity AS a
    WHERE a.time BETWEEN {since:DateTime64(6, 'UTC')} AND {until:DateTime64(6, 'UTC')} AND NOT time_unknown
    GROUP BY 1, agent_type
)
ORDER BY time, agent_type
COMMENT 'Records in each step of time, by agent type. The rate is for the part of a step that is in the range and has passed.';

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
WHERE NOT ended AND time < {since:DateTime64(6, 'UTC')} AND agent_id NOT IN (
    SELECT agent_id FROM records
    WHERE mapContains(ext, 'statelog.run_status') AND _wrong_hash = ''
    GROUP BY agent_id
    HAVING argMax(ext['statelog.run_status'], version) != 'running')
    AND agent_id NOT IN (
        SELECT agent_id FROM records
        WHERE _wrong_hash = '' AND agent_id IN (SELECT agent_id FROM records WHERE cause_kind = 'directive')
        GROUP BY agent_id
        HAVING argMaxIf(cause_name != 'release', version, cause_kind = 'directive' AND cause_error = '')
            AND argMaxIf(writer, version, cause_kind = 'directive' AND cause_error = '') = argMax(writer, version))
ORDER BY time DESC, agent_id
COMMENT 'The agents that have written nothing since a time, and have not ended, are not between runs, and obey no pause or stop.';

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
