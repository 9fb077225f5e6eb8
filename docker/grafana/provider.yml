apiVersion: 1
providers:
  - name: vllm-pti
    type: file
    options:
      path: /etc/grafana/dashboards
