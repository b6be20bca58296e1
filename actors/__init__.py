"""Ray actors and their supervision. They hold state and recover from crashes; the computation is in `pipeline`."""

import logging

# Records may name files. Without a handler, Python would print them to stderr, which Ray forwards to the head node.
logging.getLogger(__name__).addHandler(logging.NullHandler())
