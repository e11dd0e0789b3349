apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-stateful-set
spec:
  serviceName: ebb-members
  # No initial member is ready until all of them run.
  podManagementPolicy: Parallel
  # A pod that fails soon after its start must end a rollout.
  minReadySeconds: 15
  template:
    spec:
      containers:
        - name: ebb
          args:
            - serve
            - --config=/etc/ebb/config/ebb.toml
            # A name, because the pod's address changes at each start.
            - --advertise=$(EBB_NODE__NAME).ebb-members:7701
