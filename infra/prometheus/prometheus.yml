global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs: [{targets: ["alertmanager:9093"]}]

scrape_configs:
  - job_name: statelog-server
    authorization: {credentials_file: /run/statelog-token}
    static_configs: [{targets: ["server:8470"]}]
  # A service's name resolves to each of its replicas.
  - job_name: statelog-worker
    dns_sd_configs: [{names: [worker], type: A, port: 9470}]
  - job_name: statelog-sink
    dns_sd_configs: [{names: [sink], type: A, port: 9470}]
