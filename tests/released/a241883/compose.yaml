# The whole mesh on one host: `docker compose up`. docs/guide/deploying.md lists the variables that a .env file may set.
name: draftmesh

x-environment: &environment
  DRAFTMESH_MODEL: ${DRAFTMESH_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  DRAFTMESH_REDIS_URL: redis://:${REDIS_PASSWORD:-draftmesh-local}@redis:6379
  DRAFTMESH_HOST: 0.0.0.0
  # The network is private, and the published ports are on loopback.
  DRAFTMESH_ALLOW_UNAUTHENTICATED: "true"
  HF_TOKEN:

x-container: &container
  restart: unless-stopped
  logging: {driver: local} # Unlike the default driver, it rotates.
  security_opt: [no-new-privileges:true]

x-service: &service
  <<: *container
  build: {context: ., target: service}
  environment: *environment
  # Downloads take a lock for each file, so containers that start together fetch it once.
  # Workers map the same copy of each corpus, and so share its memory.
  volumes: [models:/models, data:/data]
  depends_on:
    redis: {condition: service_healthy}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 45s # Longer than --drain-s.

x-checks: &checks
  interval: 10s
  timeout: 10s
  start_interval: 2s
  start_period: 30m # The first start downloads the model.

services:
  redis:
    <<: *container
    image: redis:8.10.1-alpine
    command:
      - redis-server
      - --port
      - "6379"
      - --bind
      - 0.0.0.0
      - --requirepass
      - ${REDIS_PASSWORD:-draftmesh-local}
      - --appendonly
      - "yes"
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-draftmesh-local}
    volumes: [redis:/data]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  # Publishes the example corpus and exits.
  corpus:
    <<: *service
    command: [ingest, /examples/corpus.jsonl, --name=examples, --shared]
    volumes: [models:/models, data:/data, ./examples:/examples:ro]
    restart: "no"

  ingest:
    <<: *service
    command: [ingest-server, --port=8002]
    healthcheck:
      <<: *checks
      test: [CMD, draftmesh, health, --url=http://127.0.0.1:8002]

  # Each replica announces its address in Redis. Keep it on one network, so that it has only one.
  worker:
    <<: *service
    build: {context: ., target: worker}
    command: [worker, --port=8001]
    environment:
      <<: *environment
      DRAFTMESH_THREADS:
      DRAFTMESH_KV_CACHE_GB:
      DRAFTMESH_MAX_MODEL_LEN:
    depends_on:
      redis: {condition: service_healthy}
      corpus: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      test: [CMD, draftmesh, health, --url=http://127.0.0.1:8001]

  kv-index:
    <<: *service
    command: [kv-index, --port=8003]
    healthcheck:
      <<: *checks
      test: [CMD, draftmesh, health, --url=http://127.0.0.1:8003]

  gateway:
    <<: *service
    command: [gateway, --port=8000, --ingest-url=http://ingest:8002, --kv-index-url=http://kv-index:8003]
    environment:
      <<: *environment
      DRAFTMESH_ADMIN_KEY:
      # The port is published on loopback, where a browser can reach it under any name.
      DRAFTMESH_ALLOWED_HOST: gateway ${DRAFTMESH_ALLOWED_HOST:-}
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    # Compose stops in the reverse order, so the gateway drains while its workers still run.
    depends_on:
      worker: {condition: service_healthy}
      ingest: {condition: service_healthy}
      kv-index: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, draftmesh, health, --url=http://127.0.0.1:8000]

  prometheus:
    <<: *container
    image: prom/prometheus:v3.13.2
    volumes: [./dashboards/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    networks: [default, dashboards]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, http://127.0.0.1:9090/-/ready]

  grafana:
    <<: *container
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ./dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./dashboards/grafana/dashboards:/var/lib/grafana/dashboards:ro
    networks: [dashboards]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, http://127.0.0.1:3000/api/health]

networks:
  dashboards:

volumes:
  redis:
  models:
  data:
  prometheus:
  grafana:
