global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [/etc/prometheus/alerts.yaml]
scrape_configs:
  - job_name: outpace
    authorization: { credentials_file: /run/secrets/read-token }
    static_configs:
      - targets: ["outpace:8081"]
