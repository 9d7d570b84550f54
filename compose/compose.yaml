# A whole deployment on one host. docs/deploying.md says what to set, and what has not been run.
name: settleq

x-settleq: &settleq
  build:
    context: ..
    dockerfile: compose/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-queue: &queue
  SETTLEQ_REDIS_URL: redis://:${SETTLEQ_REDIS_PASSWORD:?make one with openssl rand -hex 32}@redis:6379/0
  SETTLEQ_OWNER_KEYS: ${SETTLEQ_OWNER_KEYS:?give a name, a colon and a secret from openssl rand -hex 32}

x-checks: &checks
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60s

services:
  redis:
    image: redis:8
    command:
      - redis-server
      - --port
      - "6379"
      - --dir
      - /data
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${SETTLEQ_REDIS_PASSWORD:?make one with openssl rand -hex 32}
    environment:
      REDISCLI_AUTH: ${SETTLEQ_REDIS_PASSWORD:?make one with openssl rand -hex 32}
    volumes: ["redis:/data"]
    ports: ["127.0.0.1:${SETTLEQ_REDIS_PORT:-6379}:6379"]
    healthcheck:
      <<: *checks
      # Without -e, redis-cli exits with 0 when the answer is an error, such as LOADING.
      test: [CMD, redis-cli, -e, -p, "6379", ping]
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${SETTLEQ_POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
      SETTLEQ_ADMIN_PASSWORD: ${SETTLEQ_ADMIN_PASSWORD:?make one with openssl rand -hex 32}
      SETTLEQ_WORKER_PASSWORD: ${SETTLEQ_WORKER_PASSWORD:?make one with openssl rand -hex 32}
      SETTLEQ_AUDITOR_PASSWORD: ${SETTLEQ_AUDITOR_PASSWORD:?make one with openssl rand -hex 32}
    volumes:
      # The image refuses a volume from an older major version. CHANGELOG.md has the upgrade.
      - postgres:/var/lib/postgresql
      - ./roles.sql:/docker-entrypoint-initdb.d/roles.sql:ro
    ports: ["127.0.0.1:${SETTLEQ_POSTGRES_PORT:-5432}:5432"]
    healthcheck:
      <<: *checks
      # Over TCP, because the image's first server answers on its socket before the roles exist.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432"]
    restart: unless-stopped

  migrate:
    <<: *settleq
    command: [settleq, migrate]
    environment:
      SETTLEQ_DATABASE_URL: postgresql://settleq_admin@postgres:5432/settleq
      PGPASSWORD: ${SETTLEQ_ADMIN_PASSWORD:?make one with openssl rand -hex 32}
      # For `verify` and `reseal`, which are run in this service too.
      SETTLEQ_ARTIFACT_KEYS: ${SETTLEQ_ARTIFACT_KEYS:-}
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *settleq
    command: [settleq, worker, --metrics-port, "9464", --metrics-host, 0.0.0.0]
    environment:
      <<: *queue
      SETTLEQ_DATABASE_URL: postgresql://settleq_worker@postgres:5432/settleq
      PGPASSWORD: ${SETTLEQ_WORKER_PASSWORD:?make one with openssl rand -hex 32}
      SETTLEQ_ARTIFACT_KEYS: ${SETTLEQ_ARTIFACT_KEYS:-}
    deploy:
      replicas: ${SETTLEQ_WORKERS:-2}
    # No fixed port on the host, since the replicas would clash.
    ports: ["127.0.0.1::9464"]
    healthcheck:
      <<: *checks
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:9464/readyz")
    depends_on:
      redis: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
    stop_grace_period: 30s
    restart: unless-stopped

  owner:
    <<: *settleq
    command: [settleq, owner, /repository, --workspace, "${SETTLEQ_WORKSPACE:?name the workspace}"]
    # Git refuses a repository that belongs to another user, and the new objects must be theirs too.
    user: ${SETTLEQ_USER:?give the uid and gid that own the repository, joined by a colon}
    environment: *queue
    volumes:
      - type: bind
        source: ${SETTLEQ_REPOSITORY:?give the absolute path of a Git repository}
        target: /repository
        bind: {create_host_path: false}
    healthcheck:
      <<: *checks
      test: [CMD, settleq, owner, --check, /repository, --workspace, "${SETTLEQ_WORKSPACE:?name the workspace}"]
    depends_on:
      worker: {condition: service_healthy}
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  redis:
  postgres:
