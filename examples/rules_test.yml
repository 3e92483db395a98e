rules: rules.yml
tests:
  - name: an ordinary loan is quiet
    agents:
      - id: loan-1
        type: loan
        initial: {applicant: c-9, risk: 0.1}
        steps:
          - {set: {/risk: 0.4}, cause: {name: credit_check, input: {bureau: a}}}
          - {kind: end}
    expect: []

  - name: a risk that is out of range for one version is caught
    agents:
      - id: loan-1
        type: loan
        initial: {applicant: c-9, risk: 0.1}
        steps:
          - set: {/risk: 1.7}
          - set: {/risk: 0.7}
    expect:
      - {alert: RiskOutOfRange, agent: loan-1, version: 1, status: resolved}

  - name: a runaway is one alert
    agents:
      - id: loan-1
        type: loan
        initial: {risk: 0.1}
        steps:
          - {repeat: 300, after: 20ms, set: {/attempt: $version}}
    expect:
      - {alert: TooFast, version: 100, status: firing}

  - name: a task must run before it is complete
    agents:
      - id: planner
        initial: {tasks: [{status: pending}]}
        steps:
          - set: {/tasks/0/status: complete}
    expect:
      - {alert: SkippedStep, path: /tasks/0/status}

  - name: only a paying customer's agent is missed
    agents:
      - {id: paid, type: support, tags: {tier: paid}}
      - {id: free, type: support, tags: {tier: free}}
    wait: 10m
    expect:
      - {alert: Stalled, agent: paid}

  - name: only the payout above the limit is caught
    agents:
      - id: clerk
        initial: {limit: 500}
        steps:
          - cause:
              - {name: payout, input: {amount: 20}}
              - {name: payout, input: {amount: 900}}
    expect:
      - {alert: BigPayout, summary: A payout of 900 is above the limit of 500.}

  - name: polling is a loop only when the answer stays the same
    agents:
      - {id: moving, steps: [{repeat: 9, cause: {name: status, input: job-1, output: $version done}}]}
      - {id: stuck, steps: [{repeat: 9, cause: {name: status, input: job-2, output: queued}}]}
    expect:
      - {alert: Loop, agent: stuck, version: 4}
