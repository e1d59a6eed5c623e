# docs/operations.md has the steps. The Secret `semlink` is yours to make: there is no default token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [transmitter.yaml, channel.yaml, receiver.yaml, basestation.yaml]
images:
  - { name: semlink, newName: semlink, newTag: 0.1.0 }
configMapGenerator:
  - name: semlink
    literals:
      - SEMLINK_HOST=0.0.0.0
      - SEMLINK_GRPC_HOST=0.0.0.0
      - SEMLINK_CHANNEL_ADDRESS=dns:///channel:50051
      - SEMLINK_SUBSCRIPTION_ADDRESS=basestation:50053
