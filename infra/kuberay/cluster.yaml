# One cluster, with a worker group for each site. Prerequisites:
#   kubectl create secret generic sonofleet-token --from-file=token=FILE
#   kubectl create secret generic sonofleet-north --from-env-file=FILE    (the site's S3 variables)
#   kubectl create configmap sonofleet-fleet --from-file=fleet.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sonofleet
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      dashboard-host: 0.0.0.0
      resources: '"{\"TPU\": 0}"'
    template:
      spec:
        containers:
          - name: ray
            image: sonofleet
            imagePullPolicy: IfNotPresent
            env:
              - &token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: sonofleet-token, key: token}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: fleet, mountPath: /etc/sonofleet}
        volumes:
          - name: fleet
            configMap: {name: sonofleet-fleet}
  workerGroupSpecs:
    - groupName: north
      # A site without a live node is reported as down, so its group cannot scale from zero.
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      # KubeRay 1.5 or later passes these to `ray start`, and rejects `labels` in rayStartParams.
      labels: {site: north}
      rayStartParams:
        resources: '"{\"TPU\": 0}"'
      template:
        spec:
          nodeSelector: {site: north}
          containers:
            - name: ray
              image: sonofleet
              imagePullPolicy: IfNotPresent
              env: [*token]
              envFrom:
                - secretRef: {name: sonofleet-north}
              resources:
                limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
