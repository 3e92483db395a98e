rules:
  - alert: TooFast
    agents: {type: loan}
    rate: {above: 100, per: 10s}
    labels: {severity: warning}
  - alert: RiskOutOfRange
    agents: {type: loan}
    invariant: "state.risk >= 0.0 && state.risk <= 1.0"
    labels: {severity: critical}
  - alert: BigPayout
    agents: {type: claims}
    call: "call.name != 'payout' || call.input.amount <= 500"
    summary: "A payout of {call.input.amount} needs a person's approval."
    action: deny
  - alert: TooManyRetries
    agents: {type: claims}
    invariant: "size(state.failed_attempts) <= 3"
    summary: "It keeps retrying a bank that is down."
    labels: {severity: critical}
    action: pause
