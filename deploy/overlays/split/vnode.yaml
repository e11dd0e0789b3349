apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ebb-vnode
  labels:
    app.kubernetes.io/name: ebb
    app.kubernetes.io/component: vnode
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: vnode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
        app.kubernetes.io/component: vnode
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_NODE__ROLES, value: "vnode,repl"}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
        # The shared patch reaches only the container named ebb, so this one is written out.
        - name: aae
          image: ebb
          args:
            - serve
            - --config=/etc/ebb/config/ebb.toml
            - --roles=aae
            - --name=$(POD_NAME)-aae
            - --vnode=$(POD_NAME)
            - --data-dir=/var/lib/ebb/aae
            - --cluster-listen=$(POD_IP):7711
            - --http-listen=$(POD_IP):7712
            - --advertise=$(POD_NAME).ebb-members:7711
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: EBB_CLUSTER__INITIAL_MEMBERS
              valueFrom:
                configMapKeyRef: {name: ebb, key: initial-members}
            - {name: EBB_STORAGE__MEMORY, value: 192MiB}
          ports:
            - {name: aae-cluster, containerPort: 7711}
            - {name: aae-http, containerPort: 7712}
          startupProbe:
            httpGet: {scheme: HTTPS, port: aae-http, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: aae-http, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: aae-http, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/ebb}
            - {name: config, mountPath: /etc/ebb/config, readOnly: true}
            - {name: tls, mountPath: /etc/ebb/tls, readOnly: true}
            - {name: cluster-tls, mountPath: /etc/ebb/cluster-tls, readOnly: true}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebb-vnode
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: vnode
