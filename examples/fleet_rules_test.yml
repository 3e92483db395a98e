rules: fleet_rules.yml
tests:
  - name: the agents of one customer use up its budget together
    agents:
      - id: support
        copies: 3
        tags: {customer: c-9}
        steps: &spend
          - {repeat: 2, cause: {kind: llm_call, name: some-model, usage: {cost_usd: 1}}}
      - {id: other, tags: {customer: c-4}, steps: *spend}
    expect:
      - alert: CustomerBudget
        summary: Agents with customer=c-9 have spent $6.00 in 1 hour, and the budget is $5.00.

  - name: a new release fails more often than the old one
    only: [ErrorShare, WorseRelease]
    agents:
      - {id: old, type: support, copies: 30, tags: {release: "1"}, steps: [{run: running}, {run: succeeded}]}
      - {id: fine, type: support, copies: 15, start: 1m, tags: {release: "2"}, steps: [{run: running}, {run: succeeded}]}
      - {id: bad, type: support, copies: 10, start: 1m, tags: {release: "2"}, steps: [{run: running}, {run: failed}]}
    wait: 17m
    expect:
      - {alert: ErrorShare, status: resolved, summary: 10 of the 55 runs of support in the last 15 minutes have failed.}
      - {alert: WorseRelease, status: firing, summary: "Release 2 of support fails in 40% of its runs, and 1 did in 0%."}

  - name: a few failures say nothing of a release
    only: [ErrorShare, WorseRelease]
    agents:
      - {id: old, type: support, copies: 30, tags: {release: "1"}, steps: [{run: running}, {run: succeeded}]}
      - {id: fine, type: support, copies: 23, start: 1m, tags: {release: "2"}, steps: [{run: running}, {run: succeeded}]}
      - {id: bad, type: support, copies: 2, start: 1m, tags: {release: "2"}, steps: [{run: running}, {run: failed}]}
    expect: []
