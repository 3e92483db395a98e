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

  - name: loops are judged by their results
    agents:
      - id: cycling
        type: loop
        steps:
          - repeat: 4
            steps: [{cause: {name: open, input: a, output: empty}}, {cause: {name: grep, input: b, output: none}}]
      - id: batch
        type: loop
        steps: [{repeat: 4, cause: [{name: open, input: a, output: empty}, {name: open, input: b, output: empty}]}]
      - id: same-id
        type: loop
        steps:
          - repeat: 4
            steps:
              - cause: {name: open, id: call_0, input: a, stage: begun, key: k}
              - cause: {name: open, id: call_0, input: a, stage: ended, key: k, output: empty}
      - {id: graph, type: loop, steps: [{repeat: 4, steps: [{node: plan}, {node: check}]}]}
      - {id: polling, type: loop, steps: [{repeat: 9, cause: {name: status, input: job, output: $version done}}]}
      - id: asked
        type: loop
        steps:
          - repeat: 4
            steps:
              - {cause: {kind: user_input, input: My balance?}, run: running}
              - {cause: {name: balance, input: {}, output: 12}, run: succeeded}
    expect:
      - {alert: Loop, agent: cycling, version: 6}
      - {alert: Loop, agent: batch, version: 3}
      - {alert: Loop, agent: same-id, version: 6}
      - {alert: Loop, agent: graph, version: 6, summary: plan and check ran in turn 3 times with the same results.}

  - name: failed runs
    agents:
      - id: failing
        type: failed_run
        steps: [{repeat: 3, steps: [{run: running}, {run: {status: failed, error: "KeyError: 'plan'"}}]}]
      - {id: mended, type: failed_run, steps: [{run: running}, {run: failed}, {run: running}, {run: succeeded}]}
      - {id: stopped, type: failed_run, steps: [{run: running}, {run: waiting}, {run: stopped}]}
      - {id: crashed, type: failed_run, steps: [{run: running}, {run: failed, kind: crash}]}
    expect:
      - {alert: RunFailed, agent: failing, version: 2, status: firing, summary: "A run failed: KeyError: 'plan'"}
      - {alert: RunFailed, agent: mended, version: 2, status: resolved}
      - {alert: Crash, agent: crashed}

  - name: doubling
    agents:
      - id: doubling
        type: doubling
        initial: &a [&line forty characters of text in every line., *line, *line, *line, *line, *line, *line]
        steps: [{state: &b [*a, *a]}, {state: &c [*b, *b]}, {state: &d [*c, *c]}, {state: [*d, *d]}]
      - {id: linear, type: doubling, initial: [*a], steps: [{repeat: 30, append: {"": *a}}]}
    expect: [{alert: Doubling, agent: doubling, version: 3}]

  - name: spawning
    agents:
      - {id: deep, type: spawning}
      - {id: child, type: spawning, parent: deep}
      - {id: grandchild, type: spawning, parent: child}
      - {id: beyond, type: spawning, parent: grandchild, copies: 2}
      - {id: worker, type: spawning, family: wide, copies: 9}
      - {id: morning, type: spawning, family: steady, depth: 2, copies: 5}
      - {id: later, type: spawning, family: steady, copies: 5, start: 61s}
    expect:
      - {alert: Spawning, agent: deep, summary: Its sub-agents spawn sub-agents more than 2 levels deep.}
      - {alert: Spawning, agent: wide, summary: Its family spawned more than 5 agents in 60 s.}

  - name: each call is judged once, with the state beside it
    agents:
      - id: paying
        type: call
        initial: {limit: 500}
        steps:
          - cause: {name: payout, input: {amount: 900}, stage: begun, key: a}
          - cause: {name: payout, input: {amount: 900}, stage: ended, key: a, output: paid}
          - cause: [{name: search, input: fees}, {name: payout, input: {amount: 20}}, {name: payout, input: {amount: 600}}]
          - set: {/limit: 1000}
          - cause: {name: payout, input: {amount: 900}}
          - cause: {kind: llm_call, name: some-model, usage: {input_tokens: 1200, cost_usd: 0.01}}
    expect:
      - alert: BigPayout
        version: 1
        summary: >-
          This does not hold for a call to payout: call.name != 'payout' || call.input.amount <= state.limit,
          where call.name is "payout", call.input.amount is 900, state.limit is 500.
      - {alert: BigPayout, version: 3}
      - {alert: LongPrompt, version: 6, summary: some-model was sent 1200 tokens by paying.}

  - name: an invariant sees each of a record's causes
    agents:
      - {id: last, type: causes, steps: [{cause: [{name: read}, {name: write}, {name: delete}]}]}
      - {id: first, type: causes, steps: [{cause: [{name: delete}, {name: read}]}]}
      - {id: neither, type: causes, steps: [{cause: [{name: read}, {name: write}]}]}
    expect:
      - {alert: Forbidden, agent: first}
      - alert: Forbidden
        agent: last
        summary: "This does not hold: mutation.cause.name != 'delete', where mutation.cause.name is \"delete\"."

  - name: an agent is idle between runs and while it waits, and stalled only in a run
    agents:
      - {id: between, type: stall, steps: [{run: running}, {run: succeeded}, {after: 1h, run: running}, {run: failed}]}
      - {id: waiting, type: stall, steps: [{run: running}, {run: waiting}]}
      - {id: hung, type: stall, steps: [{run: running}, {run: succeeded}, {after: 1h, run: running}]}
    wait: 1h
    expect: [{alert: Stall, agent: hung, version: 3}]

  - name: what could not be logged is an alert beside any rules file
    agents: [{id: holed, steps: [{set: {/n: 1}}, {unlogged: The journal was full.}, {set: {/n: 2}}]}]
    expect:
      - alert: Unlogged
        version: 2
        status: firing
        summary: Not all that the agent did was logged. The journal was full.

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
