# PD_SECRET=$(openssl rand -hex 32) docker compose --file deploy/compose.yaml up --build

name: pd

x-process: &process
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    PD_SECRET: ${PD_SECRET:?make one with `openssl rand -hex 32`}
    PD_CLUSTER_HOST: 0.0.0.0
    PD_ROUTER: router:8001
    PD_HOST_NODES: 2 # how many nodes this file has
    PD_ALLOWED_HOSTS: router # and localhost. Add any other name that clients use.
    # These come from your environment, if they are set there.
    PD_MODEL:
    PD_API_KEY:
    HF_TOKEN:
  volumes: [cache:/cache]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 330s # longer than --drain-timeout

services:
  router:
    <<: *process
    command: [router, --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [prefill, decode] # so that it stops first, and its last streams still have nodes
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      start_period: 30m

  prefill:
    <<: *process
    command: [prefill, --node-id, prefill-0]

  decode:
    <<: *process
    command: [decode, --node-id, decode-0]

volumes:
  cache:
