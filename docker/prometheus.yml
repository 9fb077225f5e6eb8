global:
  scrape_interval: 15s
scrape_configs:
  - job_name: vllm-pti
    static_configs:
      - targets: [vllm-pti:8000]
