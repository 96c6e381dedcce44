apiVersion: 1
providers:
  - name: outpace
    type: file
    options: { path: /etc/grafana/dashboards }
