apiVersion: 1
providers:
  - name: statelog
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
