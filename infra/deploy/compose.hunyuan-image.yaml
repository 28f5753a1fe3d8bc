# HunyuanImage-3.0 behind the queue. It runs code from the model's repository.
# Hardware: 170 GB of weights. They are loaded on two GPUs to reason and on two more to draw, so each needs well
# over 85 GB. With 80 GB GPUs, take eight, and change `count` here and hunyuan-image-layout.yaml.
# Licence: Tencent Hunyuan Community License, which does not apply in the EU, the UK or South Korea.
#   docker compose -f compose.yaml -f compose.hunyuan-image.yaml up --build --scale worker=0
# To keep the Qwen-Image worker too, leave out --scale, and replace `count` with `device_ids` of other GPUs.
services:
  hunyuan-image:
    image: vllm/vllm-omni:v0.30.0
    entrypoint: [vllm, serve]
    command:
      - &model tencent/HunyuanImage-3.0-Instruct
      - --omni
      - --port=8091
      - --trust-remote-code
      - --deploy-config=/layout.yaml
      # Its own limits of 300 and 600 s end long before 170 GB have been downloaded and loaded twice.
      - --stage-init-timeout=7200
      - --init-timeout=14400
    configs: [{source: hunyuan-image-layout, target: /layout.yaml}]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    ipc: host
    restart: unless-stopped
    volumes: [upstream-cache:/root/.cache]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 4, capabilities: [gpu]}]

  hunyuan-image-worker:
    extends: {file: compose.yaml, service: worker}
    build: {target: api}  # It needs no torch.
    command: [worker]
    environment:
      INKMILL_FAMILY: hunyuan-image-3.0
      INKMILL_MODEL: *model
      INKMILL_REVISION: ""
      INKMILL_UPSTREAM: http://hunyuan-image:8091/v1
      INKMILL_UPSTREAM_JOBS: "2"
      INKMILL_HEALTH_PORT: "8001"
    deploy: !reset null

configs:
  hunyuan-image-layout: {file: ./hunyuan-image-layout.yaml}

volumes:
  upstream-cache:
