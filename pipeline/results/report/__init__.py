"""Static HTML reports that open from disk, without a server."""
