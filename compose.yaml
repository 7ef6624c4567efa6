# The whole mesh on one host: `docker compose up`. docs/guide/deploying.md lists the variables that a .env file may set.
name: draftmesh

x-mesh: &mesh
  DRAFTMESH_REDIS_URL: redis://redis:6379?password_file=/redis-password/password
  DRAFTMESH_HOST: 0.0.0.0
  # The network is private, and the published ports are on loopback.
  DRAFTMESH_ALLOW_UNAUTHENTICATED: "true"
  HF_TOKEN:

x-environment: &environment
  <<: *mesh
  # The model of requests that name none. The gateway also offers every other model that has a worker.
  DRAFTMESH_MODEL: ${DRAFTMESH_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

x-container: &container
  restart: unless-stopped
  logging: {driver: local} # Unlike the default driver, it rotates.
  security_opt: [no-new-privileges:true]

x-image: &image
  <<: *container
  # Only `setup` builds it, since builds of one tag can collide. IMAGE_TARGET=worker adds torch, for the generic path.
  image: ${COMPOSE_PROJECT_NAME}:${IMAGE_TARGET:-service}
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-service: &service
  <<: *image
  environment: *environment
  volumes:
    - models:/models # Downloads take a lock for each file, so containers that start together fetch it once.
    - data:/data # Workers map the same copy of each corpus, and so share its memory.
    - redis-password:/redis-password:ro
    - &local ${MODEL_FOLDER:-models}:/local:ro # A mount cannot be optional, so this one has a harmless default.
  depends_on:
    redis: {condition: service_healthy}
  stop_grace_period: 45s # Longer than --drain-s.

# There is no start_interval, which engines before 25 refuse. Services that others wait for have shorter intervals.
# The checks use curl, because `draftmesh health` would take a quarter of a second from the model each time.
x-checks: &checks
  interval: 10s
  timeout: 10s
  start_period: 30m # The first start downloads the model.

services:
  # Makes the passwords of Redis and Grafana at the first start, and exits.
  setup:
    <<: *image
    build: {context: ., target: "${IMAGE_TARGET:-service}"}
    entrypoint: [python, -m, draftmesh.compose_passwords, /redis-password, /grafana-password, /grafana]
    environment: [REDIS_PASSWORD, GRAFANA_PASSWORD]
    volumes: [redis-password:/redis-password, grafana-password:/grafana-password, grafana:/grafana]
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE] # Grafana's database belongs to Grafana's user.
    network_mode: none
    restart: "no"

  redis:
    <<: *container
    image: redis:8.10.1-alpine
    command:
      - redis-server
      - /redis-password/redis.conf
      - --port
      - "6379"
      - --bind
      - 0.0.0.0
      - --appendonly
      - "yes"
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
    environment: [REDIS_PASSWORD] # Redis does not read it, but Compose restarts Redis when it changes.
    volumes: [redis:/data, redis-password:/redis-password:ro]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      interval: 2s
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /redis-password/password) redis-cli -e -p 6379 ping"]

  # Publishes the example corpus and exits.
  corpus:
    <<: *service
    command: [ingest, /examples/corpus.jsonl, --name=examples, --shared]
    volumes: [models:/models, data:/data, redis-password:/redis-password:ro, *local, ./examples:/examples:ro]
    restart: "no"

  ingest:
    <<: *service
    command: [ingest-server, --port=8002]
    healthcheck:
      <<: *checks
      test: [CMD, curl, -sS, --fail-with-body, --noproxy, "*", http://127.0.0.1:8002/health]

  # Each replica announces its address in Redis. Keep it on one network, so that it has only one.
  worker:
    <<: *service
    command: [worker, --port=8001]
    environment:
      <<: *environment
      DRAFTMESH_THREADS:
      DRAFTMESH_MEMORY_GB:
      DRAFTMESH_KV_CACHE_GB:
      DRAFTMESH_MAX_MODEL_LEN:
    depends_on:
      redis: {condition: service_healthy}
      corpus: {condition: service_completed_successfully}
    healthcheck:
      <<: *checks
      interval: 3s
      test: [CMD, curl, -sS, --fail-with-body, --noproxy, "*", http://127.0.0.1:8001/health]

  # Two further models, for `docker compose --profile rag up`. Any other is such a service in compose.override.yaml.
  embedder:
    extends: {service: worker}
    profiles: [rag]
    environment:
      DRAFTMESH_MODEL: ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      DRAFTMESH_MAX_MODEL_LEN: !reset null
    networks:
      default: {aliases: [worker]} # Prometheus finds the workers by this name.

  reranker:
    extends: {service: embedder}
    environment:
      DRAFTMESH_MODEL: ${RERANKING_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}

  kv-index:
    <<: *service
    command: [kv-index, --port=8003]
    environment: *mesh # Without a model, it follows the workers of all.
    healthcheck:
      <<: *checks
      test: [CMD, curl, -sS, --fail-with-body, --noproxy, "*", http://127.0.0.1:8003/health]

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
      ingest: {condition: service_started}
      kv-index: {condition: service_started}
    healthcheck:
      <<: *checks
      test: [CMD, curl, -sS, --fail-with-body, --noproxy, "*", http://127.0.0.1:8000/health]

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
      GF_SECURITY_ADMIN_PASSWORD__FILE: /grafana-password/password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - grafana-password:/grafana-password:ro
      - ./dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./dashboards/grafana/dashboards:/var/lib/grafana/dashboards:ro
    networks: [dashboards]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on:
      setup: {condition: service_completed_successfully}
      prometheus: {condition: service_started}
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
  redis-password:
  grafana-password:
