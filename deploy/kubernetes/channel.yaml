apiVersion: v1
kind: Service
metadata:
  name: channel
spec:
  selector: { app.kubernetes.io/name: channel }
  # gRPC spreads the load itself. Readiness includes the receiver, but pushes need the channel without one.
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - { name: grpc, port: 50051 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: channel
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: channel }
  template:
    metadata:
      labels: { app.kubernetes.io/name: channel }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # The preStop delay, and twice SEMLINK_DEADLINE_S.
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: channel
          image: semlink
          command: [semlink, serve, channel]
          envFrom:
            - configMapRef: { name: semlink }
          env:
            - { name: SEMLINK_FIXED_DEFAULTS, value: "1" }
            - { name: SEMLINK_METRICS_PORT, value: "9090" }
            - { name: SEMLINK_RECEIVERS, value: "edge-1=edge-1:50052" }
            - name: SEMLINK_TOKEN
              valueFrom:
                secretKeyRef: { name: semlink, key: token }
          ports:
            - { name: grpc, containerPort: 50051 }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 3Gi }
          securityContext: { allowPrivilegeEscalation: false }
          # Keep listening until the removal of this pod's endpoint has reached every proxy and DNS server.
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          startupProbe:
            grpc: { port: 50051, service: live }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            grpc: { port: 50051, service: live }
            timeoutSeconds: 10
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 12
