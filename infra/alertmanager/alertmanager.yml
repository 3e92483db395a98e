route:
  receiver: on-call
  group_by: [alertname, agent_type]
  group_wait: 5s
  group_interval: 1m
  repeat_interval: 4h

# Nobody is paged until this receiver gets a pagerduty_configs, slack_configs or the like.
receivers:
  - name: on-call
