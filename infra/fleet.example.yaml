summary: /var/lib/sonofleet/summary

# No site has `model` by default, so each frame is routed to the model of its plane, and exams are audited.
defaults:
  timeout_minutes: 360

sites:
  # On the shared cluster, on the nodes with the label site=north.
  north:
    input: s3://north/scans
    out: s3://north/results
    models: s3://north/models
    exam_protocol: s3://north/exam-protocol.yaml
    s3:
      endpoint: https://s3.north.example
      key_variable: NORTH_S3_KEY
      secret_variable: NORTH_S3_SECRET
    resources: {cores: 8, gpus: 1}

  # On a dedicated cluster, through its Jobs API.
  south:
    input: /data/ultrasound
    out: /data/sonofleet/results
    models: /data/sonofleet/models
    # Every exam at this site is of one type, whatever its DICOM descriptions say.
    exam_type: anomaly
    timeout_minutes: 240
    cluster:
      address: https://ray.south.example
      token_file: /etc/sonofleet/south.token

  # Grades every frame with one model, and so counts scans instead of exams.
  east:
    input: /data/nuchal-translucency
    out: /data/sonofleet/results
    model: first-trimester
