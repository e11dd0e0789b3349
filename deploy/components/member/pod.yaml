apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-workload
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Preferred and not required, so that a cluster with fewer machines than pods still starts.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: ebb
                matchLabelKeys: [app.kubernetes.io/component]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: ebb
          matchLabelKeys: [app.kubernetes.io/component]
      containers:
        - name: ebb
          image: ebb
          args: [serve, --config=/etc/ebb/config/ebb.toml]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: EBB_NODE__NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # Empty unless Kubernetes copies the label from the machine.
            - name: EBB_NODE__ZONE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['topology.kubernetes.io/zone']
            - name: EBB_CLUSTER__INITIAL_MEMBERS
              valueFrom:
                configMapKeyRef: {name: ebb, key: initial-members}
            - {name: EBB_NODE__DATA_DIR, value: /var/lib/ebb/data}
            - {name: EBB_NODE__LISTEN, value: "$(POD_IP):7700"}
            - {name: EBB_NODE__CLUSTER_LISTEN, value: "$(POD_IP):7701"}
            - {name: EBB_NODE__HTTP_LISTEN, value: "$(POD_IP):7702"}
            # For the client, under `kubectl exec` in a gateway.
            - {name: EBB_ENDPOINT, value: "$(POD_IP):7700"}
            - {name: EBB_CA_CERT, value: /etc/ebb/tls/ca.crt}
            - {name: EBB_TLS_NAME, value: ebb}
          ports:
            - {name: cluster, containerPort: 7701}
            - {name: http, containerPort: 7702}
          # Opening a large store takes time. /livez needs no quorum, so an outage restarts nothing.
          startupProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: http, path: /readyz/current}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: files mounted that way miss a renewed Secret.
          volumeMounts:
            - {name: data, mountPath: /var/lib/ebb}
            - {name: config, mountPath: /etc/ebb/config, readOnly: true}
            - {name: tls, mountPath: /etc/ebb/tls, readOnly: true}
            - {name: cluster-tls, mountPath: /etc/ebb/cluster-tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: ebb}
        - name: tls
          secret: {secretName: ebb-tls, defaultMode: 0440}
        - name: cluster-tls
          secret: {secretName: ebb-cluster-tls, defaultMode: 0440}
