apiVersion: apps/v1
kind: Deployment
metadata:
  name: inkmill-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: inkmill-api}
  template:
    metadata:
      labels: {app: inkmill-api}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: inkmill-api}
      automountServiceAccountToken: false
      enableServiceLinks: false  # A Service named inkmill would set INKMILL_PORT to a URL.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: inkmill-cache}}
        - {name: tmp, emptyDir: {}}
      # It does nothing unless the data is of an earlier format, and refuses while that format's pods run.
      initContainers:
        - name: migrate
          image: inkmill-api
          args: [migrate]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
          envFrom:
            - configMapRef: {name: inkmill-settings}
            - secretRef: {name: inkmill-backends}
          env:
            - {name: INKMILL_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: api
          image: inkmill-api
          ports:
            - {name: http, containerPort: 8000}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
          envFrom:
            - configMapRef: {name: inkmill-settings}
            - secretRef: {name: inkmill-backends}
          env:
            - {name: INKMILL_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
            - name: INKMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: inkmill-operator, key: api-key}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # An outage of Redis or the store fails every replica at once. For two minutes they stay in
          # service, so that clients get a 503 with Retry-After, and whatever still works.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # for the Service to stop sending requests
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: inkmill-api
spec:
  selector: {app: inkmill-api}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inkmill-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: inkmill-api}
