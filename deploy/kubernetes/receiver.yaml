# For another name, copy this file and add it to the channel's SEMLINK_RECEIVERS.
apiVersion: v1
kind: Service
metadata:
  name: edge-1
spec:
  selector: { app.kubernetes.io/name: edge-1 }
  # gRPC spreads the load itself. A new replica listens only once it has caught up.
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - { name: grpc, port: 50052 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: edge-1
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: edge-1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: edge-1 }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # The preStop delay, and twice SEMLINK_DEADLINE_S.
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      volumes:
        - { name: state, emptyDir: {} }
      containers:
        - name: receiver
          image: semlink
          command: [semlink, serve, receiver]
          envFrom:
            - configMapRef: { name: semlink }
          env:
            - { name: SEMLINK_METRICS_PORT, value: "9090" }
            - { name: SEMLINK_RECEIVER_NAME, value: "edge-1" }
            - name: SEMLINK_RECEIVER_TOKEN
              valueFrom:
                secretKeyRef: { name: semlink, key: receiver-token }
          ports:
            - { name: grpc, containerPort: 50052 }
          volumeMounts:
            - { name: state, mountPath: /state }
          resources:
            requests: { cpu: 1, memory: 768Mi }
            limits: { memory: 8Gi }
          securityContext: { allowPrivilegeEscalation: false }
          # Keep listening until the removal of this pod's endpoint has reached every proxy and DNS server.
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          startupProbe:
            grpc: { port: 50052, service: live }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            grpc: { port: 50052, service: live }
            timeoutSeconds: 10
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            timeoutSeconds: 12
