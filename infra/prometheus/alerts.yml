# Alerts on the pipeline itself. Those on agents come from statelog's own rules.
groups:
  - name: statelog
    rules:
      - alert: StatelogDown
        expr: >-
          absent(statelog_ready{job="statelog-server"} == 1)
          or absent(statelog_ready{job="statelog-worker"} == 1)
          or absent(statelog_ready{job="statelog-sink"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A part of statelog has no ready process. Run statelog doctor."}
      - alert: StatelogBehind
        expr: max by (part) (statelog_lag_records) > 100000
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.part }} is {{ $value }} records behind."}
      - alert: StatelogDeadLetters
        expr: sum(increase(statelog_dead_letters_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Messages were not records. Run statelog dead-letters."}
      - alert: StatelogRulesRejected
        expr: max(statelog_rules_rejected) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The rules file has a mistake, so older rules are in force."}
      - alert: StatelogRulesPaused
        expr: max(max_over_time(statelog_rules_paused[2m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A rule runs out of time on many agents. See the RuleFailed alerts."}
      - alert: StatelogNotDelivering
        expr: min_over_time(statelog_notifications_waiting[10m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Alerts wait for the receiver {{ $labels.receiver }}."}
      - alert: StatelogTokenExpiring
        expr: max(statelog_tokens_expiring) > 0
        labels: {severity: warning}
        annotations: {summary: "A token expires within a week. Run statelog token list, and rotate it."}
