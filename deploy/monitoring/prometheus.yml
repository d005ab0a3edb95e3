# An example: prometheus --config.file deploy/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each cluster, named pd or pd-SOMETHING. /metrics needs no API key.
  - job_name: pd
    static_configs:
      - targets:
          - 127.0.0.1:8000 # pd router
          - 127.0.0.1:8100 # pd prefill --status-port 8100
          - 127.0.0.1:8101 # pd decode --status-port 8101
