services:
  vllm-pti:
    build:
      args:
        BASE: vllm/vllm-openai
    command: ["${MODEL:-HuggingFaceTB/SmolVLM-500M-Instruct}"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
