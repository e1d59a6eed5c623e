apiVersion: v1
kind: Service
metadata:
  name: transmitter
spec:
  selector: { app.kubernetes.io/name: transmitter }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: transmitter
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: transmitter }
  template:
    metadata:
      labels: { app.kubernetes.io/name: transmitter }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # The preStop delay, and twice SEMLINK_DEADLINE_S.
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: transmitter
          image: semlink
          command: [semlink, serve, transmitter]
          envFrom:
            - configMapRef: { name: semlink }
          env:
            - { name: SEMLINK_BASESTATION_URL, value: "http://basestation:8001" }
            - name: SEMLINK_TOKEN
              valueFrom:
                secretKeyRef: { name: semlink, key: token }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: 1, memory: 1Gi }
            limits: { memory: 8Gi }
          securityContext: { allowPrivilegeEscalation: false }
          # Keep listening until the removal of this pod's endpoint has reached every proxy and DNS server.
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 10
          # All transmitters share one path. With /health/ready, a lost receiver would take them all out of the Service,
          # and callers would get no connection in place of a 503 that names it.
          readinessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            timeoutSeconds: 12
