"""Box fusion: reduce the detections of many views to one set."""
