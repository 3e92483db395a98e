# The default rules. The workers reload this file when it changes; docs/rules.md lists every kind.
rules:
  - {alert: Spike, spike: {}, labels: {severity: warning}}
  - {alert: LargeDelta, large_delta: {}, labels: {severity: warning}}
  - {alert: Loop, loop: {repeats: 3}, labels: {severity: warning}}
  - {alert: PingPong, ping_pong: {}, labels: {severity: warning}}
