# The dashboard and the alerts know the programs by these three job names.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

# In Compose, a service's name resolves to all its containers.
scrape_configs:
  - job_name: draftwire-orchestrator
    authorization: {credentials_file: /run/secrets/api_key}
    dns_sd_configs: [{names: [orchestrator], type: A, port: 8000, refresh_interval: 10s}]
  - job_name: draftwire-target
    dns_sd_configs: [{names: [target], type: A, port: 9100, refresh_interval: 10s}]
  - job_name: draftwire-draft
    dns_sd_configs: [{names: [draft], type: A, port: 9100, refresh_interval: 10s}]
