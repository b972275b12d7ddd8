apiVersion: batch/v1
kind: Job
metadata:
  name: any # the patch's target decides
spec:
  template:
    metadata:
      labels:
        nearside/sidecar: "true"
    spec:
      initContainers:
        - name: nearside
          image: nearside:0.1.0
          restartPolicy: Always # starts before the pod's containers, and stops after them
          # The Secret is for settings that are secret, or AWS_* keys where there is no workload identity.
          envFrom:
            - configMapRef:
                name: nearside
            - secretRef:
                name: nearside
                optional: true
          ports:
            - name: nearside-admin
              containerPort: 9801
          startupProbe:
            httpGet: { path: /readyz, port: 9801 }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: 9801 }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 1447Mi, ephemeral-storage: 9Gi }
            limits: { memory: 1447Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - name: nearside-cache
              mountPath: /var/cache/nearside
      volumes:
        - name: nearside-cache
          emptyDir: { sizeLimit: 9Gi }
