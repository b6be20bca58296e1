"""A one-stage detector on MobileNetV4, which costs a fraction of the Faster R-CNN."""
