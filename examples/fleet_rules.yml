# Rules over many agents. Try them with: statelog rules test examples/fleet_rules_test.yml
defaults: true
rules:
  - alert: CustomerBudget
    budget: {cost_usd: 5, per: 1h, by: tags.customer}

  - alert: LongConversation
    budget: {tokens: 2000000, by: family}

  - alert: ErrorShare
    summary: "{failed} of the {runs} runs of {agent_type} in the last 15 minutes have failed."
    sql:
      every: 1m
      query: |
        SELECT agent_type, count() AS runs, countIf(status = 'failed') AS failed
        FROM runs
        WHERE ended > now() - INTERVAL 15 MINUTE AND NOT imported
        GROUP BY agent_type
        HAVING runs >= 20 AND failed / runs > 0.1

  # Agents carry the tag `release`. Each type's newest release is compared with the one before it. The last
  # condition is a test for two proportions, so that a few unlucky runs page nobody.
  - alert: WorseRelease
    summary: "Release {release} of {agent_type} fails in {percent}% of its runs, and {before} did in {percent_before}%."
    sql:
      every: 1m
      query: |
        WITH releases AS (
          SELECT agent_type, tags['release'] AS release, min(started) AS first_seen,
            count() AS runs, countIf(status = 'failed') AS failed
          FROM runs
          WHERE release != '' AND ended > now() - INTERVAL 7 DAY AND NOT imported
          GROUP BY agent_type, release
        ), latest AS (
          SELECT agent_type, arrayReverseSort(groupArray((first_seen, release, runs, failed))) AS newest_first,
            newest_first[1] AS new, newest_first[2] AS old
          FROM releases
          GROUP BY agent_type
          HAVING count() >= 2
        )
        SELECT agent_type, new.2 AS release, old.2 AS before,
          toUInt8(round(100 * new.4 / new.3)) AS percent, toUInt8(round(100 * old.4 / old.3)) AS percent_before
        FROM latest
        WHERE least(new.3, old.3) >= 20
          AND new.4 / new.3 - old.4 / old.3 > 3 * sqrt(
            (new.4 + old.4) / (new.3 + old.3) * (1 - (new.4 + old.4) / (new.3 + old.3)) * (1 / new.3 + 1 / old.3))
