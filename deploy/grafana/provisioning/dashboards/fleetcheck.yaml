apiVersion: 1
providers:
  - name: fleetcheck
    type: file
    options: {path: /etc/grafana/dashboards/fleetcheck}
