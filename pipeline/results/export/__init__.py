"""Exports of results to CSV, COCO and DICOM SR. All of them hold data that must stay at the site."""
