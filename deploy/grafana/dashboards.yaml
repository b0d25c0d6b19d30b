apiVersion: 1

providers:
  - name: outboard
    type: file
    options:
      path: /etc/grafana/dashboards
