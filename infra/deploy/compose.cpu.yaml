# Serves the miniature with no GPU: docker compose -f compose.yaml -f compose.cpu.yaml up --build
services:
  migrate:
    environment:
      INKMILL_MODEL: sandbox
  api:
    environment:
      INKMILL_MODEL: sandbox
  worker:
    environment:
      INKMILL_MODEL: sandbox
      INKMILL_DEVICE: cpu
    deploy: !reset null
