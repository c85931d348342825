global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: skillyard
    authorization:
      credentials_file: /run/secrets/metrics_token
    # One target for each orchestrator.
    dns_sd_configs:
      - {names: [orchestrator], type: A, port: 8400}
