# docker compose -f docker-compose.yml -f deploy/compose-replicas.yml up --build --wait
# A service's name resolves to all its replicas. Put your own load balancer before the transmitters' two ports.
services:
  transmitter:
    deploy: { replicas: 2 }
    ports: !override ["127.0.0.1:8010-8011:8000"]
  channel:
    deploy: { replicas: 2 }
    environment:
      SEMLINK_FIXED_DEFAULTS: "1"
    ports: !reset []
  receiver:
    deploy: { replicas: 2 }
