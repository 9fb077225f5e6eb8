# For a GPU:  docker build -f docker/Dockerfile -t vllm-pti .
# For a CPU:  add --build-arg BASE=vllm/vllm-openai-cpu
ARG BASE=vllm/vllm-openai
ARG VLLM=0.36.0
FROM ${BASE}:v${VLLM}

RUN --mount=type=bind,target=/source,rw python3 -m pip install --no-cache-dir "/source[smolvlm]"

RUN useradd --create-home --uid 10001 pti && install -d -o pti /home/pti/.cache
USER 10001
WORKDIR /home/pti
ENV HOME=/home/pti HF_HOME=/home/pti/.cache/huggingface

EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["python3", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["vllm-pti", "serve", "--host=0.0.0.0"]
