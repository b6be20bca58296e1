"""The detectron2 backend. Every module but `checkpoint` requires the optional detectron2 package."""
