apiVersion: 1
providers:
  - name: draftmesh
    folder: draftmesh
    type: file
    options:
      path: /var/lib/grafana/dashboards
