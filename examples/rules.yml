# Try it with: statelog rules test examples/rules_test.yml
defaults: {except: [PingPong]}
rules:
  # This takes the place of the default rule of the same name.
  - alert: Loop
    loop: {repeats: 4, ignore: [wait_for_reply]}

  - alert: BigPayout
    call: "call.name != 'payout' || call.input.amount <= state.limit"
    summary: "A payout of {call.input.amount} is above the limit of {state.limit}."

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
