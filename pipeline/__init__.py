"""Decoding, detection, fusion, assessment, training and storage. Nothing in this package imports Ray."""

import logging

# Records may name files. Without a handler, Python would print them to stderr, which Ray forwards to the head node.
logging.getLogger(__name__).addHandler(logging.NullHandler())
