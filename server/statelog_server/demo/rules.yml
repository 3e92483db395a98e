rules:
  - alert: TooFast
    agents: {type: loan}
    rate: {above: 100, per: 10s}
    labels: {severity: warning}
  - alert: RiskOutOfRange
    agents: {type: loan}
    invariant: "state.risk >= 0.0 && state.risk <= 1.0"
    labels: {severity: critical}
