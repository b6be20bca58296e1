"""Starting Ray, placing actors at a site, and returning errors from them."""
