# rationd with an app beside it, Prometheus and Grafana. See docs/deployment.md.
services:
  rationd:
    build: ..
    environment:
      # For Prometheus and the published port. Only loopback may use the token even so.
      RATIOND_SERVER__LISTEN: 0.0.0.0:7284
      RATIOND_UPSTREAM__TOKEN_FILE: /run/secrets/token
    secrets: [token]
    ports: ["127.0.0.1:7284:7284"]
    volumes: ["state:/var/lib/rationd"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1g
    # Longer than server.drain_timeout, so that there is time left to save the ledger.
    stop_grace_period: 15s
    restart: unless-stopped

  # Put your app here. It shares the daemon's loopback, so it needs no token.
  app:
    image: busybox:1.37
    command:
      - sh
      - -c
      - while :; do wget -qO- "$$MARKETDATA_BASE_URL/v1/stocks/quotes/AAPL/"; sleep 60; done
    environment:
      MARKETDATA_BASE_URL: http://127.0.0.1:7284/as/app
    network_mode: service:rationd
    depends_on:
      rationd:
        condition: service_healthy
    init: true
    user: "65534:65534"
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      # View only and no accounts, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rationd.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

secrets:
  token:
    file: ./secrets/token

volumes:
  state:
  metrics:
