apiVersion: batch/v1
kind: CronJob
metadata:
  name: sonofleet-nightly
spec:
  schedule: "0 1 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: sonofleet
              imagePullPolicy: IfNotPresent
              command: [ray, job, submit, --address, "http://sonofleet-head-svc:8265", --]
              args: [sonofleet, screen, --fleet, /etc/sonofleet/fleet.yaml]
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sonofleet-token, key: token}
