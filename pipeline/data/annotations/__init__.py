"""Box annotations in COCO, YOLO and Pascal VOC format, and plane labels in CSV. `loading` is the entry point."""
