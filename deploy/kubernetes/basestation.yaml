apiVersion: v1
kind: Service
metadata:
  name: basestation
spec:
  selector: { app.kubernetes.io/name: basestation }
  # Receivers need it while the channel is down, too.
  publishNotReadyAddresses: true
  ports:
    - { name: http, port: 8001 }
    - { name: subscriptions, port: 50053 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: basestation
spec:
  replicas: 1
  serviceName: basestation
  selector:
    matchLabels: { app.kubernetes.io/name: basestation }
  template:
    metadata:
      labels: { app.kubernetes.io/name: basestation }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8001" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # The preStop delay, and twice SEMLINK_DEADLINE_S.
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: basestation
          image: semlink
          command: [semlink, serve, basestation]
          envFrom:
            - configMapRef: { name: semlink }
          env:
            - name: SEMLINK_TOKEN
              valueFrom:
                secretKeyRef: { name: semlink, key: token }
          ports:
            - { name: http, containerPort: 8001 }
            - { name: subscriptions, containerPort: 50053 }
          resources:
            requests: { cpu: 250m, memory: 768Mi }
            limits: { memory: 3Gi }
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
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 12
          volumeMounts:
            - { name: state, mountPath: /state }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
