global:
  scrape_interval: 15s

scrape_configs:
  - job_name: outboard
    static_configs:
      - targets: ["outboard:9460"]
