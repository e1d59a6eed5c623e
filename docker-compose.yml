name: semlink

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 65s

x-health: &health
  interval: 10s
  timeout: 15s
  start_period: 10m # The first start downloads the backbones.

services:
  transmitter:
    <<: *service
    command: [semlink, serve, transmitter]
    environment:
      SEMLINK_HOST: 0.0.0.0
      SEMLINK_CHANNEL_ADDRESS: channel:50051
      SEMLINK_BASESTATION_URL: http://basestation:8001
      SEMLINK_TOKEN_FILE: /secrets/token
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models", "secrets:/secrets"]
    healthcheck:
      <<: *health
      test: [CMD, semlink, health, transmitter]

  channel:
    <<: *service
    command: [semlink, serve, channel]
    environment:
      SEMLINK_GRPC_HOST: 0.0.0.0
      SEMLINK_RECEIVERS: edge-1=receiver:50052,edge-2=receiver-2:50052,edge-3=receiver-3:50052
      SEMLINK_RECEIVER_SNR_DB: edge-2=6,edge-3=0
      SEMLINK_TOKEN_FILE: /secrets/token
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["secrets:/secrets"]
    healthcheck:
      <<: *health
      test: [CMD, semlink, health, channel]

  receiver: &receiver
    <<: *service
    command: [semlink, serve, receiver]
    environment: &receiver-environment
      SEMLINK_GRPC_HOST: 0.0.0.0
      SEMLINK_RECEIVER_NAME: edge-1
      SEMLINK_SUBSCRIPTION_ADDRESS: basestation:50053
      SEMLINK_TOKEN_FILE: /secrets/token
    volumes: ["receiver:/state", "secrets:/secrets"]
    healthcheck:
      <<: *health
      test: [CMD, semlink, health, receiver]

  receiver-2:
    <<: *receiver
    profiles: [fleet]
    environment:
      <<: *receiver-environment
      SEMLINK_RECEIVER_NAME: edge-2
    volumes: ["receiver-2:/state", "secrets:/secrets"]

  receiver-3:
    <<: *receiver
    profiles: [fleet]
    environment:
      <<: *receiver-environment
      SEMLINK_RECEIVER_NAME: edge-3
    volumes: ["receiver-3:/state", "secrets:/secrets"]

  basestation:
    <<: *service
    command: [semlink, serve, basestation]
    environment:
      SEMLINK_HOST: 0.0.0.0
      SEMLINK_GRPC_HOST: 0.0.0.0
      SEMLINK_CHANNEL_ADDRESS: channel:50051
      SEMLINK_TOKEN_FILE: /secrets/token
    ports: ["127.0.0.1:8001:8001"]
    volumes: ["models:/models", "basestation:/state", "secrets:/secrets"]
    healthcheck:
      <<: *health
      test: [CMD, semlink, health, basestation]

volumes:
  models:
  secrets:
  receiver:
  receiver-2:
  receiver-3:
  basestation:
