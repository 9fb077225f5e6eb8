# On a CPU. For a GPU, add: -f docker/compose.gpu.yml
name: vllm-pti
services:
  vllm-pti:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: vllm/vllm-openai-cpu
    command:
      - ${MODEL:-HuggingFaceTB/SmolVLM-500M-Instruct}
      - --block-size=32
      - '--mm-processor-kwargs={"do_image_splitting": false}'
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?choose an API key}
      VLLM_CPU_KVCACHE_SPACE: "2"
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/home/pti/.cache"]
    shm_size: 4gb
    init: true
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/vllm-pti.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/vllm-pti.json:ro
    restart: unless-stopped

volumes:
  cache:
  metrics:
