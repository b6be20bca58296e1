"""Accuracy of the detections, plane verdicts and drift alerts."""
