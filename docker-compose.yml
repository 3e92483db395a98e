# One host, with every port on loopback. Put your own secrets in .env: docs/operate/deploy.md lists them.
name: statelog

x-statelog: &statelog
  image: statelog:0.2.0
  # The server's service builds it. Several builds of one tag at once can fail.
  pull_policy: never
  restart: unless-stopped
  init: true
  stop_grace_period: 45s
  depends_on:
    kafka: {condition: service_healthy}
    clickhouse: {condition: service_healthy}

x-kafka: &kafka
  STATELOG_KAFKA: kafka:19092
  STATELOG_DATA: /var/lib/statelog
  STATELOG_LOG_FORMAT: json

x-writer: &writer
  STATELOG_CLICKHOUSE: http://writer:${CLICKHOUSE_WRITER_PASSWORD:-local-writer}@clickhouse:8123
  STATELOG_REPLICATED: ${STATELOG_REPLICATED:-false}

x-probe: &probe
  interval: 10s
  timeout: 8s
  retries: 6
  start_period: 60s

x-metrics-probe: &metrics-probe
  <<: *probe
  test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9470/healthz')"]

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: [kafka:/var/lib/kafka/data]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_MESSAGE_MAX_BYTES: 68157440
      # A lone broker has no replica to recover from, so it syncs before it acknowledges.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      <<: *probe
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "127.0.0.1:19092"]

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.36.3
    restart: unless-stopped
    ports: ["127.0.0.1:8123:8123"]
    ulimits: {nofile: 262144}
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./infra/clickhouse/users.xml:/etc/clickhouse-server/users.d/statelog.xml:ro
    environment:
      WRITER_PASSWORD: ${CLICKHOUSE_WRITER_PASSWORD:-local-writer}
      READER_PASSWORD: ${CLICKHOUSE_READER_PASSWORD:-local-reader}
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:8123/ping"]

  server:
    <<: *statelog
    build: {context: ., dockerfile: infra/Dockerfile}
    pull_policy: build
    command: [serve, --host, 0.0.0.0, --port, "8470", --no-worker, --no-sink]
    ports: ["127.0.0.1:8470:8470"]
    # It holds the key that signs the seals. Back it up.
    volumes: [server:/var/lib/statelog]
    environment:
      <<: [*kafka, *writer]
      STATELOG_CLICKHOUSE_READER: http://reader:${CLICKHOUSE_READER_PASSWORD:-local-reader}@clickhouse:8123
      STATELOG_ALERTMANAGER: http://alertmanager:9093
      STATELOG_PUBLIC_URL: ${STATELOG_PUBLIC_URL:-http://127.0.0.1:8470}
      STATELOG_WRITE_TOKEN: ${STATELOG_WRITE_TOKEN:-local-write}
      STATELOG_READ_TOKEN: ${STATELOG_READ_TOKEN:-local-read}
      STATELOG_ADMIN_TOKEN: ${STATELOG_ADMIN_TOKEN:-local-admin}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"]

  worker:
    <<: *statelog
    command: [process, --rules, /etc/statelog/rules.yml, --metrics-host, 0.0.0.0, --metrics-port, "9470"]
    deploy: {replicas: 2}
    # The folder, since an editor replaces the file when it saves.
    volumes: ["./infra/rules:/etc/statelog:ro"]
    environment: *kafka
    healthcheck: *metrics-probe

  sink:
    <<: *statelog
    command: [sink, --metrics-host, 0.0.0.0, --metrics-port, "9470"]
    environment:
      <<: [*kafka, *writer]
    healthcheck: *metrics-probe

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: [prometheus:/prometheus, "./infra/prometheus:/etc/prometheus:ro"]
    configs: [{source: read-token, target: /run/statelog-token}]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes: [alertmanager:/alertmanager, "./infra/alertmanager:/etc/alertmanager:ro"]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:9093/-/ready"]

  grafana:
    image: grafana/grafana:13.2.5
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes: [grafana:/var/lib/grafana, "./infra/grafana:/etc/grafana/provisioning:ro"]
    environment:
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource@4.23.4
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-local-grafana}
      READER_PASSWORD: ${CLICKHOUSE_READER_PASSWORD:-local-reader}
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

configs:
  read-token:
    content: ${STATELOG_READ_TOKEN:-local-read}

volumes:
  alertmanager:
  clickhouse:
  grafana:
  kafka:
  prometheus:
  server:
