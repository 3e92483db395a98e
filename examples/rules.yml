# Try it with: statelog rules test examples/rules_test.yml
rules:
  # A file replaces the default rules, so these three bring them back.
  - alert: Spike
    spike: {}
  - alert: LargeDelta
    large_delta: {}
  - alert: Looping
    loop: {repeats: 3}

  - alert: KeepsFailing
    repeated_failure: {repeats: 3}

  - alert: TooFast
    agents: {type: loan}
    rate: {above: 100, per: 10s}
    labels: {severity: critical}
    annotations: {runbook: "Pause the agent, then read its last versions with statelog log."}

  - alert: RiskOutOfRange
    agents: {type: loan}
    invariant: "state.risk >= 0.0 && state.risk <= 1.0"

  - alert: ApplicantChanged
    agents: {type: loan}
    immutable: /applicant

  - alert: SkippedStep
    transitions:
      path: /tasks/*/status
      allow: {pending: [running], running: [complete, failed]}

  - alert: Stalled
    agents: {type: support, tags: {tier: paid}}
    stall: 5m
