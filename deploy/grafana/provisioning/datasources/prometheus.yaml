apiVersion: 1
datasources:
  - name: Prometheus
    uid: fleetcheck-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData: {timeInterval: 30s}  # the scrape interval
