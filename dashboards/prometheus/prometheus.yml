global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The dashboards and the alert rules rely on these job names.
scrape_configs:
  - job_name: gateway
    static_configs: [{targets: ["gateway:8000"]}]
  - job_name: worker
    dns_sd_configs: [{names: [worker], type: A, port: 8001, refresh_interval: 5s}]
  - job_name: ingest
    static_configs: [{targets: ["ingest:8002"]}]
  - job_name: kv-index
    static_configs: [{targets: ["kv-index:8003"]}]
