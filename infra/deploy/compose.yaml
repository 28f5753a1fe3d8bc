# inkmill on one machine with an NVIDIA GPU. docs/deploy.md has the steps; compose.cpu.yaml drops the GPU.
name: inkmill

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: inkmill
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET_KEY:?set it in infra/deploy/.env, to a long random string}

x-settings: &settings
  <<: *store-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://store:8333
  HF_TOKEN: ${HF_TOKEN:-}
  INKMILL_MODEL: ${INKMILL_MODEL:-Qwen/Qwen-Image-2.1}
  INKMILL_REVISION: ${INKMILL_REVISION:-}
  INKMILL_REDIS_URL: redis://redis:6379/0
  INKMILL_STORE: s3://inkmill

x-api-image: &api-image
  context: ../..
  dockerfile: infra/deploy/Dockerfile
  target: api

x-process: &process
  init: true
  restart: unless-stopped
  volumes: [cache:/cache]
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  # It does nothing unless the data is of an earlier format, and refuses while that format's processes run.
  migrate:
    build: *api-image
    command: [migrate]
    environment: *settings
    volumes: [cache:/cache]
    depends_on:
      redis: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  api:
    <<: *process
    build: *api-image
    environment:
      <<: *settings
      INKMILL_API_KEY: ${INKMILL_API_KEY:?set it in infra/deploy/.env, to a long random string}
      # Links to images are signed for this address, so it must be the one that clients use.
      INKMILL_STORE_PUBLIC_URL: ${INKMILL_STORE_PUBLIC_URL:-http://localhost:8333}
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 1m

  worker:
    <<: *process
    build:
      <<: *api-image
      target: worker
    environment:
      <<: *settings
      INKMILL_DEVICE: cuda
      INKMILL_GRACE_SECONDS: "60"
    stop_grace_period: 70s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8001/readyz')"]
      interval: 10s
      start_period: 1h  # The first start downloads 33 GB.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  redis:
    image: redis:8.8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    restart: unless-stopped
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  store:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # Only the S3 gateway checks keys, so the other parts listen on the container's loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *store-keys
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:8333:8333"]
    restart: unless-stopped
    volumes: [store:/data]

  # Makes the bucket. The store's port opens before it can store anything, so this waits for a write.
  bucket:
    build: *api-image
    depends_on: [store]
    environment: *settings
    entrypoint:
      - python
      - -c
      - |
        import boto3, tenacity

        @tenacity.retry(stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(1), reraise=True)
        def prepare(s3):
            if "inkmill" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
                s3.create_bucket(Bucket="inkmill")
            s3.put_object(Bucket="inkmill", Key="ready", Body=bytes(4096))
            s3.delete_object(Bucket="inkmill", Key="ready")

        prepare(boto3.client("s3"))

volumes:
  cache:
  redis:
  store:
