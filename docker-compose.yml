# The cluster that docs/operations.md describes. Its three secrets have no defaults: put them in .env.
name: swishpress

x-settings: &settings
  SWISHPRESS_BROKER_URL: redis://redis:6379/0
  SWISHPRESS_DATABASE_URL: postgresql://swishpress:${POSTGRES_PASSWORD:?letters and digits}@postgres/swishpress
  SWISHPRESS_STORE_URL: s3://swishpress
  SWISHPRESS_MAX_UPLOAD_BYTES: ${SWISHPRESS_MAX_UPLOAD_BYTES:-}
  SWISHPRESS_STALL_SECONDS: ${SWISHPRESS_STALL_SECONDS:-}
  SWISHPRESS_MAX_QUEUED_JOBS: ${SWISHPRESS_MAX_QUEUED_JOBS:-}
  SWISHPRESS_MAX_TIME_BUDGET: ${SWISHPRESS_MAX_TIME_BUDGET:-}
  SWISHPRESS_SOURCE_PREFIXES: ${SWISHPRESS_SOURCE_PREFIXES:-}
  SWISHPRESS_KEEP_UPLOADS_SECONDS: ${SWISHPRESS_KEEP_UPLOADS_SECONDS:-}
  SWISHPRESS_KEEP_RESULTS_SECONDS: ${SWISHPRESS_KEEP_RESULTS_SECONDS:-}
  SWISHPRESS_CONCURRENCY: ${SWISHPRESS_CONCURRENCY:-}
  SWISHPRESS_JOB_MEMORY_BYTES: ${SWISHPRESS_JOB_MEMORY_BYTES:-}
  SWISHPRESS_GRACE_SECONDS: ${SWISHPRESS_GRACE_SECONDS:-}
  SWISHPRESS_LEASE_SECONDS: ${SWISHPRESS_LEASE_SECONDS:-}
  SWISHPRESS_MAX_ATTEMPTS: ${SWISHPRESS_MAX_ATTEMPTS:-}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: swishpress
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?letters and digits}

x-role: &role
  init: true
  restart: unless-stopped
  # Time for a worker to store its search's last checkpoint.
  stop_grace_period: 2m
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *settings
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}
    s3: {condition: service_healthy}

x-check: &check {interval: 5s, timeout: 5s, retries: 12}

services:
  api:
    <<: *role
    build: {context: ., target: api}
    environment:
      <<: *settings
      SWISHPRESS_API_KEYS: ${SWISHPRESS_API_KEYS:?name:key}
      SWISHPRESS_WEBHOOK_HOSTS: ${SWISHPRESS_WEBHOOK_HOSTS:-}
      SWISHPRESS_WEBHOOK_SECRET: ${SWISHPRESS_WEBHOOK_SECRET:-}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    networks: [outside, default]

  worker:
    <<: *role
    build: {context: ., target: worker}
    # Containers that share a machine find each other here, to split its cores.
    volumes: ["seats:/data"]
    environment: &worker
      <<: *settings
      TMPDIR: /data

  worker-gpu:
    <<: *role
    profiles: [gpu]
    build: {context: ., target: worker-gpu}
    volumes: ["seats:/data"]
    environment: *worker
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # It keeps nothing: the job table refills it.
  redis:
    image: redis:8
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck: {<<: *check, test: [CMD, redis-cli, ping]}

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: swishpress
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?letters and digits}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck: {<<: *check, test: [CMD, pg_isready, -h, 127.0.0.1, -U, swishpress]}

  # Only its S3 port, which needs the secret, listens beyond its own container. The image would preallocate about 7 GiB.
  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -master.telemetry=false, -master.peers=none, -master.volumeSizeLimitMB=1024, -volume.max=0, -master.volumePreallocate=false]
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: swishpress
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?letters and digits}
    volumes: ["store:/data"]
    # The check also makes the bucket, if it is not there.
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "wget -qO- http://127.0.0.1:8333/status && { wget -qO- http://127.0.0.1:8888/buckets/swishpress/ || echo s3.bucket.create -name swishpress | weed shell; }"]

networks:
  default: {internal: true}
  outside: {}

volumes:
  database:
  store:
  seats:
