# One rule of each kind, each for an agent type of its own.
gap_grace: 2s
rules:
  - {alert: Rate, agents: {type: rate}, rate: {above: 5, per: 10s}}
  - {alert: PathRate, agents: {type: path_rate}, rate: {above: 2, per: 10s, path: /goal}}
  - {alert: Spike, agents: {type: spike}, spike: {}}
  - {alert: Stall, agents: {type: stall}, stall: 5m}
  - {alert: OverLimit, agents: {type: over_limit}, large_delta: {above: 20}}
  - {alert: OverUsual, agents: {type: over_usual}, large_delta: {factor: 5, at_least: 30}}
  - {alert: Growth, agents: {type: growth}, growth: {above: 100, per: 1m}}
  - {alert: Loop, agents: {type: loop}, loop: {repeats: 3}}
  - {alert: KeepsFailing, agents: {type: failing}, repeated_failure: {repeats: 3}}
  - {alert: RunFailed, agents: {type: failed_run}, failed_run: {}}
  - {alert: Doubling, agents: {type: doubling}, doubling: {times: 2, at_least: 2KB}}
  - {alert: Spawning, agents: {type: spawning}, spawning: {depth: 2, agents: 5, per: 1m}}
  - alert: BigPayout
    agents: {type: call}
    call: "call.name != 'payout' || call.input.amount <= state.limit"
  - alert: LongPrompt
    agents: {type: call}
    call: "call.usage.input_tokens <= 1000"
    summary: "{call.name} was sent {call.usage.input_tokens} tokens by {agent.id}."
  - alert: Forbidden
    agents: {type: causes}
    invariant: "mutation.cause.name != 'delete'"
  - {alert: FlipFlop, agents: {type: flip_flop}, flip_flop: {path: /plan, flips: 4}}
  - {alert: Invariant, agents: {type: invariant}, invariant: "state.risk <= 1.0"}
  - {alert: Lasting, agents: {type: lasting}, for: 10s, invariant: "state.risk <= 1.0"}
  - alert: Unexplained
    agents: {type: previous}
    invariant: "state.limit <= previous.limit || mutation.intent == 'approved'"
  - alert: Transitions
    agents: {type: transitions}
    transitions: {path: /tasks/*/status, allow: {pending: [running], running: [complete, failed]}}
  - {alert: References, agents: {type: references}, references: {from: /tasks/*/owner, to: /users}}
  - {alert: Immutable, agents: {type: immutable}, immutable: /customer}
  - {alert: Monotonic, agents: {type: monotonic}, monotonic: /step}
  - {alert: Schema, agents: {type: schema}, schema: {properties: {risk: {type: number}}, required: [risk]}}
  - {alert: Python, agents: {type: python}, python: "kinds_check:overdrawn"}
  - {alert: Scoped, agents: {id: "vip-*", tags: {tier: [gold, silver]}}, immutable: /n}
