apiVersion: 1
datasources:
  - name: ClickHouse
    uid: statelog-clickhouse
    type: grafana-clickhouse-datasource
    jsonData: {host: clickhouse, port: 8123, protocol: http, username: grafana, defaultDatabase: statelog}
    secureJsonData: {password: $READER_PASSWORD}
  - name: Prometheus
    uid: statelog-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
