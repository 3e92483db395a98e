# In each test, the agents that are not expected to fire are the quiet case.
rules: kinds.yml
tests:
  - name: rate
    agents:
      - {id: fast, type: rate, steps: [{repeat: 20, set: {/n: $version}}]}
      - {id: slow, type: rate, steps: [{repeat: 20, after: 3s, set: {/n: $version}}]}
      - {id: goal, type: path_rate, steps: [{repeat: 5, set: {/goal: $version}}]}
      - {id: other, type: path_rate, steps: [{repeat: 5, set: {/n: $version}}]}
    expect: [{alert: Rate, agent: fast, version: 5}, {alert: PathRate, agent: goal, version: 3, path: /goal}]

  - name: a spike against the agent's own past
    agents:
      - id: bursting
        type: spike
        steps: [{repeat: 100, after: 500ms, set: {/n: $version}}, {repeat: 80, after: 10ms, set: {/n: $version}}]
      - {id: steady, type: spike, steps: [{repeat: 110, after: 500ms, set: {/n: $version}}]}
    expect: [{alert: Spike, agent: bursting}]

  - name: an agent that was always busy is no spike
    agents: [{id: busy, type: spike, steps: [{repeat: 1500, after: 25ms, set: {/n: $version}}]}]
    expect: []

  - name: a young agent against its type
    agents:
      - {id: peer, type: spike, copies: 6, steps: [{repeat: 20, set: {/n: $version}}]}
      - {id: young, type: spike, start: 15s, steps: [{repeat: 300, after: 5ms, set: {/n: $version}}]}
      - {id: short, type: spike, start: 10s, steps: [{repeat: 60, after: 5ms, set: {/n: $version}}]}
    wait: 5s
    expect: [{alert: Spike, agent: young}]

  - name: a whole type surges
    agents:
      - {id: usual, type: spike, copies: 5, steps: [{repeat: 60, set: {/n: $version}}]}
      - {id: crowd, type: spike, copies: 40, start: 50s, steps: [{repeat: 6, after: 300ms, set: {/n: $version}}]}
    wait: 5s
    expect: [{alert: Spike, agent: ""}]

  - name: stall
    agents:
      - {id: silent, type: stall}
      - {id: ended, type: stall, steps: [{kind: end}]}
      - {id: woke, type: stall, steps: [{after: 6m, set: {/n: 1}}, {kind: end}]}
      - {id: working, type: stall, steps: [{repeat: 3, after: 4m, set: {/n: $version}}]}
    expect: [{alert: Stall, agent: silent, status: firing}, {alert: Stall, agent: woke, status: resolved}]

  - name: large delta and growth
    agents:
      - {id: limit, type: over_limit, steps: [{set: {/a: short}}, {set: {/b: a text of well over twenty bytes}}]}
      - id: unusual
        type: over_usual
        steps: [{repeat: 12, set: {/n: $version}}, {set: {/b: a text that is much longer than those before}}]
      - {id: usual, type: over_usual, steps: [{repeat: 15, set: {/b: "$version is as long as all the others"}}]}
      - {id: growing, type: growth, initial: {a: []}, steps: [{repeat: 20, append: {/a: ten bytes}}]}
      - {id: creeping, type: growth, initial: {a: []}, steps: [{repeat: 20, after: 30s, append: {/a: ten bytes}}]}
    expect:
      - {alert: OverLimit, agent: limit, version: 2, path: /b}
      - {alert: OverUsual, agent: unusual, version: 13}
      - {alert: Growth, agent: growing}

  - name: the same search every 5 s for an hour
    agents:
      - {id: stuck, type: loop, steps: [{repeat: 720, after: 5s, cause: {name: search, input: {q: fees}}}]}
      - {id: paging, type: loop, steps: [{repeat: 720, after: 5s, cause: {name: search, input: {page: $version}}}]}
      - {id: one-call, type: loop, steps: [{repeat: 9, set: {/n: $version}, cause: {name: search, id: c1}}]}
    expect: [{alert: Loop, agent: stuck, version: 3, status: firing}]

  - name: the same failure under changing arguments
    agents:
      - id: failing
        type: failing
        steps: [{repeat: 5, cause: {name: open, input: {file: f$version}, error: "f$version: permission denied"}}]
      - id: recovering
        type: failing
        steps:
          - repeat: 4
            steps:
              - {repeat: 2, cause: {name: open, input: {file: f$version}, error: permission denied}}
              - {cause: {name: open, input: {file: f$version}}}
    expect: [{alert: KeepsFailing, agent: failing, version: 3}]

  - name: flip-flop
    agents:
      - id: torn
        type: flip_flop
        initial: {plan: a}
        steps: [{repeat: 4, steps: [{set: {/plan: b}}, {set: {/plan: a}}]}]
      - {id: advancing, type: flip_flop, initial: {plan: a}, steps: [{repeat: 8, set: {/plan: $version}}]}
    expect: [{alert: FlipFlop, agent: torn, version: 4, path: /plan}]

  - name: invariant
    agents:
      - {id: once, type: invariant, initial: {risk: 0.1}, steps: [{set: {/risk: 1.5}}, {set: {/risk: 1}}]}
      - {id: sound, type: invariant, initial: {risk: 0.1}, steps: [{set: {/risk: 0.9}}]}
      - {id: raised, type: previous, initial: {limit: 1}, steps: [{set: {/limit: 2}}]}
      - {id: approved, type: previous, initial: {limit: 1}, steps: [{set: {/limit: 2}, intent: approved}]}
    expect: [{alert: Invariant, agent: once, version: 1, path: /risk, status: resolved}, {alert: Unexplained, agent: raised}]

  - name: for
    agents:
      - {id: lasting, type: lasting, initial: {risk: 2.0}}
      - {id: passing, type: lasting, initial: {risk: 2.0}, steps: [{after: 9s, set: {/risk: 0.0}}]}
    wait: 5s
    expect: [{alert: Lasting, agent: lasting, version: 0, status: firing}]

  - name: a rule that fails is reported once and stops nothing
    agents:
      - {id: odd, type: invariant, copies: 3, steps: [{set: {/risk: high}}]}
      - {id: late, type: invariant, start: 5s, initial: {risk: 2.0}}
    expect: [RuleFailed, {alert: Invariant, agent: late}]

  - name: transitions
    agents:
      - {id: skipping, type: transitions, initial: &tasks {tasks: [{status: complete}, {status: pending}]},
         steps: [{set: {/tasks/1/status: complete}}]}
      - {id: orderly, type: transitions, initial: *tasks,
         steps: [{set: {/tasks/1/status: running}}, {remove: [/tasks/0]}, {set: {/tasks/0/status: failed}}]}
    expect: [{alert: Transitions, agent: skipping, path: /tasks/1/status}]

  - name: references
    agents:
      - {id: dangling, type: references, initial: &team {users: {u1: {}, u2: {}}, tasks: [{owner: u1}]},
         steps: [{remove: [/users/u1]}]}
      - {id: whole, type: references, initial: *team, steps: [{remove: [/users/u2]}]}
    expect: [{alert: References, agent: dangling, path: /tasks/0/owner}]

  - name: immutable and monotonic
    agents:
      - {id: swapped, type: immutable, initial: {customer: {id: 1}}, steps: [{set: {/customer/id: 2}}]}
      - {id: set-once, type: immutable, steps: [{set: {/customer: c}}, {set: {/n: 1}}]}
      - {id: falling, type: monotonic, initial: {step: 2}, steps: [{set: {/step: 1}}]}
      - {id: rising, type: monotonic, initial: {step: 2}, steps: [{set: {/step: 3}}]}
    expect: [{alert: Immutable, agent: swapped}, {alert: Monotonic, agent: falling}]

  - name: schema and python
    agents:
      - {id: text, type: schema, initial: {risk: 0.1}, steps: [{set: {/risk: high}}]}
      - {id: number, type: schema, initial: {risk: 0.1}, steps: [{set: {/risk: 2}}]}
      - {id: overdrawn, type: python, initial: {balance: 1}, steps: [{set: {/balance: -1}}]}
      - {id: solvent, type: python, initial: {balance: 1}, steps: [{set: {/balance: 0}}]}
    expect: [{alert: Schema, agent: text, path: /risk}, {alert: Python, agent: overdrawn}]

  - name: scope, and the crash alert beside a rules file
    agents:
      - {id: vip-1, tags: {tier: gold}, initial: {n: 0}, steps: [{set: {/n: 1}}]}
      - {id: vip-2, tags: {tier: tin}, initial: {n: 0}, steps: [{set: {/n: 1}}]}
      - {id: guest, tags: {tier: gold}, initial: {n: 0}, steps: [{set: {/n: 1}}, {kind: crash}]}
    expect: [{alert: Scoped, agent: vip-1}, {alert: Crash, agent: guest}]
