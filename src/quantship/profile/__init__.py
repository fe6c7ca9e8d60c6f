"""One way to serve a variant on a target."""
