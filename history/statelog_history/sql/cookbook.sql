-- field-history: Who changed this field of this agent, when and why?
SELECT version, time, old, new, intent, cause_name, trace_id
FROM changes
WHERE agent_id = 'loan-17' AND path = '/risk'
ORDER BY version;

-- ever-held: Which agents ever had this status, and when first?
SELECT agent_id, min(since) AS first_held
FROM field_spans(path = '/status')
WHERE value = '"review"'
GROUP BY agent_id
ORDER BY first_held, agent_id;

-- fleet-at-a-time: How many agents were in each status ten minutes ago?
WITH now() - INTERVAL 10 MINUTE AS moment
SELECT value AS status, count() AS agents
FROM field_spans(path = '/status')
WHERE since <= moment AND (until IS NULL OR until > moment) AND value IS NOT NULL
GROUP BY status
ORDER BY agents DESC, status;

-- time-in-status: How long does each step from one status to the next take?
SELECT value AS status, next_value AS next_status, count() AS times,
    quantileExact(0.5)(seconds) AS p50_seconds, quantileExact(0.99)(seconds) AS p99_seconds
FROM field_spans(path = '/status')
WHERE seconds IS NOT NULL AND value IS NOT NULL
GROUP BY status, next_status
ORDER BY times DESC, status, next_status;

-- skipped-review: Which agents were approved without passing through review?
SELECT agent_id, since AS entered, value AS status, until AS approved
FROM field_spans(path = '/status')
WHERE next_value = '"approved"' AND value != '"review"'
ORDER BY approved, agent_id;

-- large-jumps: Where did a number move by more than 0.5 in one step?
SELECT agent_id, version, time, old, new, intent, cause_name
FROM changes
WHERE path = '/risk' AND abs(toFloat64OrNull(new) - toFloat64OrNull(old)) > 0.5
ORDER BY time, agent_id;

-- one-call: What did this tool call change, in every agent?
SELECT agent_id, version, op, path, old, new
FROM changes
WHERE cause_id = 'call_1'
ORDER BY time, agent_id, version, op_index;

-- one-trace: What changed within this OpenTelemetry trace?
SELECT time, agent_id, version, span_id, path, old, new
FROM changes
WHERE trace_id = '4bf92f3577b34da6a3ce929d0e0e4736'
ORDER BY time, agent_id, version, op_index;

-- one-customer: What did any agent do for this customer?
SELECT time, agent_id, version, kind, intent, cause_name
FROM mutations
WHERE tags['customer'] = 'c-9'
ORDER BY time, agent_id, version;

-- unexplained: Which fields change without a cause?
SELECT agent_type, path, count() AS changes, uniqExact(agent_id) AS agents
FROM changes
WHERE kind = 'mutate' AND cause_kind = '' AND cause_name = ''
GROUP BY agent_type, path
ORDER BY changes DESC, agent_type, path
LIMIT 50;

-- failing-tools: Which tools fail, and how?
SELECT cause_name AS tool, count() AS records, countIf(cause_error != '') AS failed,
    argMaxIf(cause_error, time, cause_error != '') AS last_error
FROM mutations
WHERE cause_kind = 'tool_call'
GROUP BY tool
HAVING failed > 0
ORDER BY failed DESC, tool;

-- taken-back: Which changes were undone or rolled back?
SELECT agent_id, version, time, kind, intent, ops.path AS paths
FROM mutations
WHERE kind IN ('undo', 'rollback')
ORDER BY time, agent_id;

-- behind-alerts: What did the record that set off each firing alert change?
SELECT a.rule AS rule, a.agent_id AS agent_id, a.version AS version, c.path AS path, c.old AS old, c.new AS new
FROM changes AS c
JOIN (SELECT rule, agent_id, version FROM alerts WHERE status = 'firing') AS a
    ON c.agent_id = a.agent_id AND c.version = a.version
WHERE c.agent_id IN (SELECT agent_id FROM alerts WHERE status = 'firing')
ORDER BY rule, agent_id, version, c.op_index;

-- busiest: Which agents wrote the most in the last hour?
SELECT *
FROM top_mutators(since = now() - INTERVAL 1 HOUR, until = now())
LIMIT 10;

-- gone-quiet: Which agents have not ended, and have been silent for ten minutes?
SELECT *
FROM quiet_agents(since = now() - INTERVAL 10 MINUTE)
LIMIT 100;

-- second-writers: Which agents have records off their main line?
SELECT agent_id, writer, reason, min(version) AS first_version, count() AS records
FROM branches
GROUP BY agent_id, writer, reason
ORDER BY agent_id, first_version;

-- gaps: Which agents lack versions in the middle of their history?
SELECT agent_id, max(version) - min(version) + 1 - count() AS missing
FROM mutations
GROUP BY agent_id
HAVING missing > 0
ORDER BY agent_id;
