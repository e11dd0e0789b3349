# Under the Parallel policy, a rollout replaces a healthy pod while one with a lower number is
# unready, which costs both quorums. This refuses that deletion, and the controller tries again.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ebb-one-at-a-time
spec:
  paramKind: {apiVersion: apps/v1, kind: StatefulSet}
  matchConstraints:
    objectSelector:
      matchLabels:
        app.kubernetes.io/name: ebb
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    # The second name is every controller's, where they have no accounts of their own.
    - name: by-the-controller
      expression: >-
        request.userInfo.username in
        ['system:serviceaccount:kube-system:statefulset-controller', 'system:kube-controller-manager']
  variables:
    - name: isWanted
      expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.uid == params.metadata.uid)
        && int(oldObject.metadata.labels['apps.kubernetes.io/pod-index']) < params.spec.replicas
        && !has(params.metadata.deletionTimestamp)
        && !has(namespaceObject.metadata.deletionTimestamp)
    - name: isReady
      expression: >-
        oldObject.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True')
  validations:
    # A pod is available when it has been ready for minReadySeconds. The status is of this
    # generation only after the controller has looked at every pod.
    - expression: >-
        !variables.isWanted || !variables.isReady
        || (params.status.?observedGeneration.orValue(0) == params.metadata.generation
        && params.status.?availableReplicas.orValue(0) >= params.spec.replicas)
      message: this pod is replaced when all the pods of its StatefulSet are available
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ebb-one-at-a-time
spec:
  policyName: ebb-one-at-a-time
  validationActions: [Deny]
  # With no namespace, these are the StatefulSets in the pod's own.
  paramRef:
    selector:
      matchLabels:
        app.kubernetes.io/name: ebb
    parameterNotFoundAction: Allow
