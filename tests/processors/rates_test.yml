# Run with the default rules. Each agent has only as many records as its test needs.
tests:
  - name: a steady rate is left alone
    agents: [{id: poller, type: mail, steps: [{repeat: 720, after: 20s, set: {/n: $version}}]}]
    expect: []

  - name: a steady rate falls to nothing
    agents: [{id: poller, type: mail, steps: [{repeat: 720, after: 20s, set: {/n: $version}}]}]
    wait: 15m
    expect: [{alert: Spike, agent: "", status: firing}]

  - name: a steady rate falls to nearly nothing, and comes back
    agents:
      - id: poller
        type: mail
        steps:
          - {repeat: 720, after: 20s, set: {/n: $version}}
          - {repeat: 6, after: 10m, set: {/n: $version}}
          - {repeat: 90, after: 20s, set: {/n: $version}}
    expect: [{alert: Spike, agent: "", status: resolved}]

  - name: a nightly job alerts on two nights of six
    agents:
      - {id: poller, type: mail, steps: [{repeat: 1728, after: 5m, set: {/n: $version}}]}
      - id: job
        type: mail
        steps:
          - repeat: 6
            steps:
              - {after: 23h55m, set: {/n: $version}}
              - {repeat: 300, after: 1s, set: {/n: $version}}
    expect: [{alert: Spike, agent: ""}, {alert: Spike, agent: ""}]
