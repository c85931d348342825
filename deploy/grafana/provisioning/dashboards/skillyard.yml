apiVersion: 1
providers:
  - {name: Skillyard, type: file, options: {path: /etc/grafana/dashboards}}
